// What the recurrent kernels share.
#pragma once

#include "cpu/activations.h"
#include "cpu/sharing.h"
#include "cpu/weights.h"

namespace fastcl::cpu {
namespace {

// A [B, T, width] array, seen through one group's rows.
template <class T>
struct Sequences {
  T* at(Index r, Index step) const { return data + (group.row[r] * steps + step) * width; }

  void clear_padding() const {
    for (Index r = 0; r < group.size; ++r) {
      std::memset(at(r, group.length[r]), 0, (steps - group.length[r]) * width * sizeof(T));
    }
  }

  T* data;
  const RowGroup& group;
  Index steps, width;
};

// The vector at `unit` of an incoming gradient; zero if there is no such gradient.
template <class T>
FASTCL_INLINE Vec<T> load_gradient(const Strided<T>& grad, Index row, Index step, Index unit,
                                   Index width) {
  if (!grad.data) return Vec<T>{};
  const T* units = grad.data + row * grad.row_stride + step * grad.step_stride;
  return load_part(units, unit, width, grad.unit_stride);
}

// Copies a group's rows out of an optional [B, width] array.
template <class T>
void gather(Rows<T> target, const T* source, const RowGroup& group, Index width) {
  for (Index r = 0; source && r < group.size; ++r) {
    copy(target[r], source + group.row[r] * width, width);
  }
}

// The reverse, for an array that is always there.
template <class T>
void scatter(T* target, Rows<T> source, const RowGroup& group, Index width) {
  for (Index r = 0; r < group.size; ++r) copy(target + group.row[r] * width, source[r], width);
}

// For a result of [B, T, width].
template <class Problem, class T>
void prepare_result(const Problem& p, T* data, Index width) {
  prefer_huge_pages(data, p.batch * p.steps * width * sizeof(T));
}

// An optional bias, or zeros, as the `start` of a product.
template <class T>
class Bias {
 public:
  Bias(const T* source, Index width) : row_(1, width) {
    if (source) copy(row_[0], source, width);
  }

  operator Rows<const T>() const { return row_.repeated(); }

 private:
  const RowBuffer<T> row_;
};

// bias + x[t] * weights. No step depends on another here, so a few rows take many steps in one
// product, which reads the weights once and fills its tiles.
template <class T>
class InputSums {
 public:
  InputSums(Sequences<const T> x, const Weights<T>& weights, const Bias<T>& bias, Index width,
            Team team)
      : x_(x),
        team_(team),
        weights_(weights),
        bias_(bias),
        width_(width),
        steps_at_once_(smaller(x.group.length[0], ceil_div(kRowsAtOnce, x.group.size))),
        inputs_(steps_at_once_ * x.group.size, x.width),
        // A cell may read one vector past the end.
        sums_(steps_at_once_ * x.group.size, width + kLanes<T>) {}

  // The sums of the rows that are running, to add to. Call it for each step in turn.
  Rows<T> at(Index step) {
    if (step == end_) multiply_from(step);
    const Rows<T> sums = sums_.from_row(next_row_);
    next_row_ += x_.group.running_at(step);
    return sums;
  }

 private:
  static constexpr Index kRowsAtOnce = 48;

  void multiply_from(Index first) {
    end_ = smaller(first + steps_at_once_, x_.group.length[0]);
    next_row_ = 0;
    // The steps of a single sequence are side by side already.
    const bool is_single = x_.group.size == 1;
    const Rows<const T> inputs = is_single ? Rows<const T>{x_.at(0, first), x_.width} : inputs_;
    const Index count = is_single ? end_ - first : gather_steps(first);
    team_.split(width_, kPanelWidth<T>,
                [&](Span columns) { weights_.multiply(sums_, bias_, inputs, count, columns); });
  }

  // Returns how many rows it has filled.
  Index gather_steps(Index first) const {
    Index count = 0;
    for (Index t = first; t < end_; ++t) {
      for (Index r = 0, rows = x_.group.running_at(t); r < rows; ++r, ++count) {
        copy(inputs_[count], x_.at(r, t), x_.width);
        prefetch(x_.at(r, t + steps_at_once_), x_.width);
      }
    }
    return count;
  }

  const Sequences<const T> x_;
  const Team team_;
  const Weights<T>& weights_;
  const Bias<T>& bias_;
  const Index width_, steps_at_once_;
  const RowScratch<T> inputs_, sums_;
  Index end_ = 0, next_row_ = 0;
};

// The input's weights serve many steps in one product.
inline Usage for_inputs(Usage usage) { return {usage.batch * usage.steps, 1, usage.in_bfloat16}; }

template <class Problem>
Usage usage_of(const Problem& p) {
  return {p.batch, p.steps, p.in_bfloat16};
}

}  // namespace
}  // namespace fastcl::cpu
