// Dilated convolutions, pooled a tile at a time, so that their outputs never leave the cache.
// Each lane is a filter. A step is then one vector at any length and dilation, with no remainder.
#pragma once

#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

constexpr Index kMixedAtOnce = 8;      // steps, so that their multiply-adds overlap
constexpr Index kConvolvedAtOnce = 4;  // the same
constexpr Index kTile = 64;  // steps, summed apart so that rounding does not grow with the length

// A NaN in `b` passes through these.
template <class V>
FASTCL_INLINE V most(V a, V b) {
  return a > b ? a : b;
}

template <class V>
FASTCL_INLINE V least(V a, V b) {
  return a < b ? a : b;
}

// `signal` has zeros on both sides, as far as the taps reach and `kConvolvedAtOnce` steps more.
// `weight` starts at the first tap.
template <class T>
FASTCL_INLINE void convolve(const T* signal, Index count, Index dilation, const T* weight,
                            Index columns, Vec<T>* outputs) {
  Vec<T> taps[kTaps];
  for (Index k = 0; k < kTaps; ++k) taps[k] = load(weight + k * columns);
  const Index gap = dilation * kLanes<T>;
  for (Index t = 0; t < count; t += kConvolvedAtOnce) {
    Vec<T> y[kConvolvedAtOnce];
    FASTCL_UNROLL
    for (Index k = 0; k < kTaps; ++k) {
      const T* window = signal + t * kLanes<T> + (k - kTaps / 2) * gap;
      FASTCL_UNROLL
      for (Index i = 0; i < kConvolvedAtOnce; ++i) {
        const Vec<T> value = load(window + i * kLanes<T>);
        y[i] = k ? y[i] + taps[k] * value : taps[k] * value;
      }
    }
    FASTCL_UNROLL
    for (Index i = 0; i < kConvolvedAtOnce; ++i) outputs[t + i] = y[i];
  }
}

// Row t is the sum of the steps before t. Double precision keeps the differences exact.
template <class T>
void running_totals(const T* x, Index length, Index channels, double* totals) {
  for (Index i = 0; i < length * channels; ++i) totals[i + channels] = totals[i] + x[i];
}

template <class T>
void moving_average(const double* totals, Index length, Index channels, Index window, T* to) {
  const Index back = window / 2, ahead = window - back;
  const double share = 1.0 / window;
  for (Index t = 0; t < length;) {
    // Where the window is whole, all its steps make one loop, which vectorises at any width.
    const Index count = t >= back && t + ahead < length ? length - ahead - t : 1;
    const double* later = totals + smaller(t + ahead, length) * channels;
    const double* earlier = totals + (t - smaller(back, t)) * channels;
    T* own = to + t * channels;
    for (Index i = 0; i < count * channels; ++i) own[i] = T((later[i] - earlier[i]) * share);
    t += count;
  }
}

// The mix of channels that each of one vector of filters reads.
template <class T>
void mix_channels(const Convolution<T>& p, const T* x, Index length, const T* weight, Rows<T> to) {
  for (Index first = 0; first < length; first += kMixedAtOnce) {
    Vec<T> sums[kMixedAtOnce] = {};
    const Index last = smaller(kMixedAtOnce, length - first) - 1;
    for (Index channel = 0; channel < p.channels; ++channel) {
      const Vec<T> share = load(weight + channel * p.filters);
      FASTCL_UNROLL
      for (Index i = 0; i < kMixedAtOnce; ++i) {
        sums[i] += share * x[(first + smaller(i, last)) * p.channels + channel];
      }
    }
    FASTCL_UNROLL
    for (Index i = 0; i < kMixedAtOnce; ++i) {
      if (i <= last) store(to[first + i], sums[i]);
    }
  }
}

template <class T>
FASTCL_INLINE Vec<T> swap_pairs(Vec<T> value) {
  Vec<T> swapped{};
  FASTCL_UNROLL
  for (Index lane = 0; lane < kLanes<T>; ++lane) swapped[lane] = value[lane ^ 1];
  return swapped;
}

template <class T>
void convolve_and_pool(const T* mixed, Index length, Index dilation, const T* weight, Index filters,
                       T* pooled) {
  Vec<T> y[kTile], slopes[kThresholds], offsets[kThresholds], totals[2 * kThresholds] = {};
  // With constants for these bounds, GCC compares and blends, where one instruction would do.
  const Vec<T> slack = load(weight + kTaps * filters), zero = splat(T(length < 0)), one = zero + 1;
  for (Index q = 0; q < kThresholds; ++q) {
    slopes[q] = load(weight + (kTaps + 1 + q) * filters);
    offsets[q] = load(weight + (kTaps + 1 + kThresholds + q) * filters);
  }

  for (Index first = 0; first < length; first += kTile) {
    Vec<T> sums[kThresholds] = {}, running[kThresholds] = {};
    const Index end = smaller(first + kTile, length);
    convolve(mixed + first * kLanes<T>, end - first, dilation, weight, filters, y);
    for (Index t = 0; t < end - first; ++t) {
      const Vec<T> capped = least(swap_pairs<T>(y[t]) + slack, y[t]);
      FASTCL_UNROLL
      for (Index q = 0; q < kThresholds; ++q) {
        sums[q] += least(one, most(zero, capped * slopes[q] + offsets[q]));
        running[q] += sums[q];
      }
    }
    // `running` counts step t `end - t` times, and its position is (2t + 1 - length) / length.
    for (Index q = 0; q < kThresholds; ++q) {
      totals[q] += sums[q];
      totals[kThresholds + q] += (T(2 * end + 1 - length) * sums[q] - 2 * running[q]) / T(length);
    }
  }
  for (Index i = 0; i < 2 * kThresholds; ++i) store(pooled + i * filters, totals[i] / T(length));
}

template <class T>
void pool_convolutions(const Convolution<T>& p, int threads) {
  const Index vectors = p.filters / kLanes<T>;
  Index widest = 1;
  for (Index group = 0; group < p.filters / kGroup; ++group) {
    widest = p.dilations[group] > widest ? p.dilations[group] : widest;
  }
  threads = useful_threads(threads, 1.0 * p.batch * p.steps * p.filters * (p.channels + 32));
  // Threads share a sequence only where there are too few to go round.
  const Index parts = smaller(ceil_div(threads, p.batch > 0 ? p.batch : 1), vectors);

  parallel_for(p.batch * parts, threads, [&](Index job) {
    const FlushDenormals flush;
    const Index row = job / parts, part = job % parts;
    const Index length = p.lengths[row] < 1 ? 1 : smaller(p.lengths[row], p.steps);
    // From a dilation of `length` on, every tap but the middle one reads zeros alone.
    const Index margin = kTaps / 2 * smaller(widest, length);
    const RowBuffer<T> buffer(length + 2 * margin + kConvolvedAtOnce, kLanes<T>);
    const Rows<T> mixed = buffer.from_row(margin);
    const T* x = p.x + row * p.steps * p.channels;
    const RowBuffer<double> totals(1, (length + 1) * p.channels);
    const RowBuffer<T> averages(1, length * p.channels);
    running_totals(x, length, p.channels, totals[0]);
    Index averaged = 1;  // the window of what `averages` holds
    for (Index v = vectors * part / parts; v < vectors * (part + 1) / parts; ++v) {
      const Index first = v * kLanes<T>, window = p.windows[first / kGroup];
      if (window > 1 && window != averaged) {
        moving_average(totals[0], length, p.channels, averaged = window, averages[0]);
      }
      mix_channels(p, window > 1 ? averages[0] : x, length, p.weight + first, mixed);
      convolve_and_pool(mixed[0], length, smaller(p.dilations[first / kGroup], length),
                        p.weight + p.channels * p.filters + first, p.filters,
                        p.pooled + row * 2 * kThresholds * p.filters + first);
    }
  });
}

}  // namespace
}  // namespace fastcl::cpu
