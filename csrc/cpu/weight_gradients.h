// The weight gradients of a recurrent layer, as one product over its real steps: padding is never
// read. Each part of the steps has its own sums, and parts are added in order, so bits repeat.
#pragma once

#include "cpu/matmul.h"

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

// Adds `count` steps to `sums`, whose rows are the two factors' inputs and then the bias.
template <class T>
void add_outer_products(StepCursor<T> at, Index count, Rows<T> sums, Index inputs) {
  const WeightGradients<T>& p = at.p;
  const Index depth = ceil_div(count, ceil_div(count, kBlockSteps));
  Packed<T> deltas(depth, p.width);
  const Index strips = ceil_div(inputs, kStrip);
  const RowBuffer<T> factors(strips * depth, kStrip), zero(1, inputs > p.width ? inputs : p.width);
  const T one = 1;
  const auto put = [&](Index k, Index first, const T* source, Index size) {
    for (Index done = 0; done < size;) {
      const Index column = (first + done) % kStrip, run = smaller(kStrip - column, size - done);
      copy(factors[(first + done) / kStrip * depth + k] + column, source + done, run);
      done += run;
    }
  };

  for (; count > 0; count -= depth) {
    for (Index k = 0; k < depth; ++k, at.skip(1)) {
      if (k >= count) {
        put(k, 0, zero[0], inputs);
        deltas.fill_rows(k, 1, p.width, zero[0]);
        continue;
      }
      const Index position = at.row * p.steps + at.step;
      deltas.fill_rows(k, 1, p.width, p.delta + position * p.width);
      Index first = 0;
      for (const Factor<T>& f : p.factors) {
        const T* source = f.start ? f.start + at.row * f.size : zero[0];
        if (!f.is_previous || at.step > 0) source = f.data + (position - f.is_previous) * f.size;
        put(k, first, source, f.size);
        first += f.size;
      }
      put(k, first, &one, 1);
    }
    for (Index strip = 0; strip < strips; ++strip) {
      const Rows<T> own = sums.from_row(strip * kStrip);
      const Index height = smaller(kStrip, inputs - strip * kStrip);
      multiply<T, true>({own, own, factors.from_row(strip * depth), deltas}, height);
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
    add_outer_products(at, end - first, sums.from_row(part * inputs), inputs);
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
