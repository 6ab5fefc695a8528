// Dilated convolutions that are measured against their own size in each sequence, and against each
// other. Each lane is a contest, whose filters read one mix of the channels.
#pragma once

#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

constexpr Index kTile = 64;  // steps, whose outputs stay in the first cache

template <class T>
FASTCL_INLINE Vec<T> ramp(Vec<T> value) {
  const Vec<T> zero{}, one = splat(T(1));
  value = zero > value ? zero : value;  // NaN passes through.
  return one < value ? one : value;
}

// Writes the mix without its mean, or its differences. Rows outside the sequence stay zero.
template <class T>
void mix_signal(const Contests<T>& p, const T* x, Index length, const T* weight, bool differences,
                Rows<T> to) {
  Vec<T> total{};
  for (Index first = 0; first < length; first += kTile) {
    Vec<T> part{};
    for (Index t = first; t < smaller(first + kTile, length); ++t) {
      const T* from = x + (differences ? t : 0) * p.channels;
      const T* now = x + (differences ? smaller(t + 1, length - 1) : t) * p.channels;
      Vec<T> sum{};
      for (Index d = 0; d < p.channels; ++d) {
        sum += load(weight + d * p.contests) * (now[d] - from[d]);
      }
      store(to[t], sum);
      part += sum;
    }
    total += part;
  }
  const Vec<T> mean = total / T(length);
  for (Index t = 0; t < length && !differences; ++t) store(to[t], load(to[t]) - mean);
}

template <class T>
FASTCL_INLINE void convolve(const T* signal, Index count, Index dilation, const T* weight,
                            Index stride, Vec<T>* outputs) {
  Vec<T> taps[kTaps];
  for (Index k = 0; k < kTaps; ++k) taps[k] = load(weight + k * stride);
  for (Index t = 0; t < count; ++t) {
    const T* window = signal + (t - kTaps / 2 * dilation) * kLanes<T>;
    Vec<T> y = taps[0] * load(window);
    FASTCL_UNROLL
    for (Index k = 1; k < kTaps; ++k) y += taps[k] * load(window + k * dilation * kLanes<T>);
    outputs[t] = y;
  }
}

// Over `count` steps from `signal`. The first pass finds the sizes, and the second pools.
template <class T>
void hold_contests(const T* signal, Index count, Index dilation, const T* weight, Index stride,
                   T* pooled) {
  const Vec<T> zero{};
  const T* levels = weight + kRivals * kTaps * stride;
  Vec<T> y[kRivals][kTile], highest[kTile], lowest[kTile];
  Vec<T> sizes[kRivals] = {}, totals[kRivals][kLevels + 2] = {}, size{};

  for (Index first = 0; first < count; first += kTile) {
    const Index steps = smaller(kTile, count - first);
    for (Index f = 0; f < kRivals; ++f) {
      convolve(signal + first * kLanes<T>, steps, dilation, weight + f * kTaps * stride, stride,
               y[f]);
      Vec<T> sum{};
      for (Index t = 0; t < steps; ++t) sum += y[f][t] < zero ? -y[f][t] : y[f][t];
      sizes[f] += sum;
    }
  }
  for (Index f = 0; f < kRivals; ++f) {
    sizes[f] = sizes[f] / T(count) + T(kLeastSize);
    size += sizes[f] / T(kRivals);
  }

  const Vec<T> slope = T(kSteepness) / size;
  for (Index first = 0; first < count; first += kTile) {
    const Index steps = smaller(kTile, count - first);
    for (Index f = 0; f < kRivals && count > kTile; ++f) {
      convolve(signal + first * kLanes<T>, steps, dilation, weight + f * kTaps * stride, stride,
               y[f]);
    }
    for (Index t = 0; t < steps; ++t) {
      Vec<T> high = y[0][t], low = high;
      FASTCL_UNROLL
      for (Index f = 1; f < kRivals; ++f) {
        high = y[f][t] > high ? y[f][t] : high;
        low = y[f][t] < low ? y[f][t] : low;
      }
      highest[t] = 1 - high * slope;
      lowest[t] = 1 + low * slope;
    }
    for (Index f = 0; f < kRivals; ++f) {
      const Vec<T> own_slope = T(kSteepness) / sizes[f];
      Vec<T> offsets[kLevels], sums[kLevels + 2] = {};
      for (Index q = 0; q < kLevels; ++q) {
        offsets[q] = T(0.5) - T(kSteepness) * load(levels + (f * kLevels + q) * stride);
      }
      for (Index t = 0; t < steps; ++t) {
        const Vec<T> value = y[f][t];
        FASTCL_UNROLL
        for (Index q = 0; q < kLevels; ++q) sums[q] += ramp<T>(value * own_slope + offsets[q]);
        sums[kLevels] += (zero > value ? zero : value) * ramp<T>(highest[t] + value * slope);
        sums[kLevels + 1] += ramp<T>(lowest[t] - value * slope);
      }
      for (Index i = 0; i < kLevels + 2; ++i) totals[f][i] += sums[i];
    }
  }
  for (Index f = 0; f < kRivals; ++f) {
    totals[f][kLevels] /= size;
    for (Index i = 0; i < kLevels + 2; ++i) {
      store(pooled + (i * kRivals + f) * stride, totals[f][i] / T(count));
    }
  }
}

template <class T>
void pool_contests(const Contests<T>& p, int threads) {
  const Index vectors = p.contests / kLanes<T>;
  threads = useful_threads(threads, 1.0 * p.batch * p.steps * p.contests * (p.channels + 320));
  // Threads share a sequence only where there are too few to go round.
  const Index parts = smaller(ceil_div(threads, p.batch > 0 ? p.batch : 1), vectors);
  Index widest = 1;
  for (Index group = 0; group < p.contests / kGroup; ++group) {
    widest = p.dilations[group] > widest ? p.dilations[group] : widest;
  }

  parallel_for(p.batch * parts, threads, [&](Index job) {
    const FlushDenormals flush;
    const Index row = job / parts, part = job % parts;
    const Index length = p.lengths[row] < 1 ? 1 : smaller(p.lengths[row], p.steps);
    const Index margin = kTaps / 2 * smaller(widest, length);
    const RowBuffer<T> buffer(length + 2 * margin, kLanes<T>);
    const Rows<T> signal = buffer.from_row(margin);
    for (Index v = part; v < vectors; v += parts) {
      const Index first = v * kLanes<T>, kind = p.kinds[first / kGroup];
      const Index dilation = smaller(p.dilations[first / kGroup], length);
      const Index reach = kTaps / 2 * dilation;
      const Index trimmed = (kind & kTrims) && length > 2 * reach + 1 ? reach : 0;
      mix_signal(p, p.x + row * p.steps * p.channels, length, p.weight + first, kind & kDifferences,
                 signal);
      hold_contests(signal[trimmed], length - 2 * trimmed, dilation,
                    p.weight + p.channels * p.contests + first, p.contests,
                    p.pooled + row * (kLevels + 2) * kRivals * p.contests + first);
    }
  });
}

}  // namespace
}  // namespace fastcl::cpu
