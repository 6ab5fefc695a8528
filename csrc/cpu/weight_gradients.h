// The weight gradients of a recurrent layer, as one product over its real steps: padding is never
// read. Each part of the steps has its own sums, and parts are added in order, so bits repeat.
#pragma once

#include "cpu/matmul.h"
#include "cpu/transpose.h"

namespace fastcl::cpu {
namespace {

// A panel of deltas and a strip of factors, over this many steps, share the L1 cache.
constexpr Index kBlockSteps = 96;
constexpr Index kStrip = 48;  // inputs; whole vectors, and whole tiles

// Walks over the real steps of a batch, sequence after sequence.
template <class T>
struct StepCursor {
  Index length() const {
    if (!p.lengths) return p.steps;
    return p.lengths[row] < 1 ? 1 : smaller(p.lengths[row], p.steps);
  }

  void skip(Index count) {
    for (step += count; row < p.batch && step >= length(); ++row) step -= length();
  }

  const WeightGradients<T>& p;
  Index row = 0, step = 0;
};

// What one step multiplies: its delta, by the two factors' inputs and by 1 for the bias.
template <class T>
struct Step {
  const T* delta;
  const T* inputs[3];
};

template <class T>
Step<T> step_at(const StepCursor<T>& at, const T* zeros) {
  static constexpr T kOne = 1;
  const Index position = at.row * at.p.steps + at.step;
  const auto input = [&](const Factor<T>& f) {
    if (!f.is_previous || at.step > 0) return f.data + (position - f.is_previous) * f.size;
    return f.start ? f.start + at.row * f.size : zeros;
  };
  return {at.p.delta + position * at.p.width,
          {input(at.p.factors[0]), input(at.p.factors[1]), &kOne}};
}

// A vector of one step's values, or of two steps' as pairs.
template <class W, class T>
FASTCL_INLINE Vec<W> load_terms(const T* low, const T* high, Index first, Index count) {
  if constexpr (std::is_same_v<W, Pair>) {
    return paired(load_part(low, first, count), load_part(high, first, count));
  } else {
    return load_part(low, first, count);
  }
}

// Adds `count` steps to `sums`, whose rows are the two factors' inputs and then the bias.
template <class W, class T>
void add_outer_products(StepCursor<T> at, Index count, Rows<T> sums, Index inputs) {
  constexpr Index kStepsPerTerm = std::is_same_v<W, Pair> ? 2 : 1;
  const WeightGradients<T>& p = at.p;
  const Index terms = ceil_div(count, kStepsPerTerm);
  const Index depth = ceil_div(terms, ceil_div(terms, kBlockSteps));
  const Index strips = ceil_div(inputs, kStrip),
              sizes[] = {p.factors[0].size, p.factors[1].size, 1};
  const Packed<W> deltas(depth, p.width);
  const RowScratch<W> factors(strips * depth, kStrip), joined(1, strips * kStrip + kLanes<W>);
  const RowBuffer<T> zeros(1, inputs > p.width ? inputs : p.width);

  // Steps of zeros fill the last block.
  const auto next_step = [&]() -> Step<T> {
    if (count == 0) return {zeros[0], {zeros[0], zeros[0], zeros[0]}};
    const Step<T> step = step_at(at, zeros[0]);
    at.skip(1);
    --count;
    return step;
  };

  while (count > 0) {
    for (Index k = 0; k < depth; ++k) {
      const Step<T> low = next_step(), high = kStepsPerTerm == 2 ? next_step() : low;
      for (Index column = 0; column < p.width; column += kLanes<T>) {
        store(deltas.at(k, column), load_terms<W>(low.delta, high.delta, column, p.width));
      }
      for (Index i = 0, first = 0; i < 3; first += sizes[i++]) {
        for (Index u = 0; u < sizes[i]; u += kLanes<T>) {
          store(joined[0] + first + u, load_terms<W>(low.inputs[i], high.inputs[i], u, sizes[i]));
        }
      }
      for (Index strip = 0; strip < strips; ++strip) {
        copy(factors[strip * depth + k], joined[0] + strip * kStrip, kStrip);
      }
    }
    for (Index strip = 0; strip < strips; ++strip) {
      const Rows<T> totals = sums.from_row(strip * kStrip);
      const Product<T, W> product{totals, totals, factors.from_row(strip * depth), deltas};
      multiply_many<true>(product, smaller(kStrip, inputs - strip * kStrip), {0, p.width});
    }
  }
}

template <class T>
void weight_gradients(const WeightGradients<T>& p, int threads) {
  const Index inputs = p.factors[0].size + p.factors[1].size + 1;
  Index steps = 0;
  for (StepCursor<T> at{p}; at.row < p.batch; ++at.row) steps += at.length();
  threads = useful_threads(threads, 1.0 * steps * inputs * p.width);
  const Index parts = smaller(threads, ceil_div(steps, kBlockSteps / 2));

  const RowBuffer<T> sums((parts > 0 ? parts : 1) * inputs, p.width);
  parallel_for(parts, threads, [&](Index part) {
    const FlushDenormals flush;
    const Index first = steps * part / parts, end = steps * (part + 1) / parts;
    StepCursor<T> at{p};
    at.skip(first);
    const Rows<T> totals = sums.from_row(part * inputs);
    if constexpr (sizeof(T) == sizeof(Pair)) {
      if (p.in_bfloat16) return add_outer_products<Pair>(at, end - first, totals, inputs);
    }
    add_outer_products<T>(at, end - first, totals, inputs);
  });
  for (Index part = 1; part < parts; ++part) {
    T *total = sums[0], *own = sums[part * inputs];
    for (Index i = 0; i < inputs * sums.stride; i += kLanes<T>) {
      store(total + i, load(total + i) + load(own + i));
    }
  }

  Index first = 0;
  for (const Factor<T>& f : p.factors) {
    if (f.output_stride == 1) {
      for (Index i = 0; i < f.size; ++i)
        copy(f.gradient + i * f.input_stride, sums[first + i], p.width);
    } else {
      transpose(f.gradient, f.output_stride, sums[first], sums.stride, f.size, p.width);
    }
    first += f.size;
  }
  copy(p.bias_gradient, sums[first], p.width);
}

}  // namespace
}  // namespace fastcl::cpu
