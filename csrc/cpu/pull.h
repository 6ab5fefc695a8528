// One pass over the weights, for a quadratic penalty and for its gradient.
#pragma once

#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

constexpr Index kPullRun = 1024;  // Plain sums stay this short, to keep their digits.

template <class T>
T pull_run(const Pull<T> p, T scale, Index first, Index end) {
  Vec<T> total{};
  for (Index i = first; i < end; i += kLanes<T>) {
    const Vec<T> distance = load_part(p.x, i, end) - load_part(p.anchor, i, end);
    const Vec<T> force = load_part(p.weight, i, end) * distance;
    total += force * distance;
    if (p.result) {
      store_part(p.result, i, end, (p.base ? load_part(p.base, i, end) : Vec<T>{}) + scale * force);
    }
  }
  return sum_lanes<T>(total);
}

template <class T>
double pull(const Pull<T>* terms, Index count, double scale, int threads) {
  double size = 0;
  for (Index k = 0; k < count; ++k) size += terms[k].size;
  const Index parts = useful_threads(threads, 4 * size);
  const RowBuffer<double> totals(parts, 8);
  // Each thread takes the same share of a tensor as in torch's own loops, and so finds it in cache.
  parallel_for(parts, parts, [&](Index part) {
    const FlushDenormals flush;
    for (Index k = 0; k < count; ++k) {
      const Index end = terms[k].size * (part + 1) / parts;
      for (Index first = terms[k].size * part / parts; first < end; first += kPullRun) {
        totals[part][0] += pull_run(terms[k], T(scale), first, smaller(first + kPullRun, end));
      }
    }
  });
  for (Index part = 1; part < parts; ++part) totals[0][0] += totals[part][0];
  return totals[0][0];
}

}  // namespace
}  // namespace fastcl::cpu
