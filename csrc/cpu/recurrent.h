// What the recurrent kernels share. A job takes its own batch rows through all of time, so no step
// needs a barrier.
#pragma once

#include "cpu/activations.h"
#include "cpu/matmul.h"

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

// `step_work` is the multiply-adds of one step of one row.
template <class Problem, class Job>
void for_each_group(const Problem& p, double step_work, int threads, const Job& job) {
  threads = useful_threads(threads, step_work * p.batch * p.steps);
  const RowGroups groups(p.lengths, p.batch, p.steps, threads, 1);
  parallel_for(groups.count, threads, [&](Index index) {
    const FlushDenormals flush;
    job(groups[index]);
  });
}

}  // namespace
}  // namespace fastcl::cpu
