// Dilated convolutions that are measured against their own size in each sequence, and against each
// other. Each lane is a contest, whose filters read one mix of the channels.
#pragma once

#include "cpu/convolution.h"

namespace fastcl::cpu {
namespace {

constexpr Index kKept = 1024;  // The outputs of more steps are made again for the second pass.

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

// The first pass finds the sizes, and the second pools. Each ramp is summed in the outputs' own
// units, and scaled at the end, which also brings in any NaN.
template <class T>
void hold_contests(const T* signal, Index count, Index dilation, const T* weight, Index columns,
                   Vec<T>* kept, T* pooled) {
  const Vec<T> zero = splat(T(count < 0));  // not a constant, as in `convolve_and_pool`
  Vec<T> sizes[kRivals] = {}, totals[kRivals][kLevels + 2] = {}, size{};
  const auto outputs = [&](Index first, Index f) {
    return kept + (count > kKept ? 0 : first * kRivals) + f * kTile;
  };
  const auto make = [&](Index first, Index f) {
    convolve(signal + first * kLanes<T>, smaller(kTile, count - first), dilation,
             weight + f * kTaps * columns, columns, outputs(first, f));
  };

  for (Index first = 0; first < count; first += kTile) {
    for (Index f = 0; f < kRivals; ++f) make(first, f);
    Vec<T> sums[kRivals] = {};
    for (Index t = 0; t < smaller(kTile, count - first); ++t) {
      const Vec<T>* all = outputs(first, 0) + t;
      FASTCL_UNROLL
      for (Index f = 0; f < kRivals; ++f) sums[f] += most(all[f * kTile], -all[f * kTile]);
    }
    for (Index f = 0; f < kRivals; ++f) sizes[f] += sums[f];
  }
  for (Index f = 0; f < kRivals; ++f) {
    sizes[f] = sizes[f] / T(count) + T(kLeastSize);
    size += sizes[f] / T(kRivals);
  }

  const Vec<T> margin = size / T(kSteepness);
  for (Index first = 0; first < count; first += kTile) {
    const Index steps = smaller(kTile, count - first);
    for (Index f = 0; f < kRivals && count > kKept; ++f) make(first, f);
    Vec<T> highest[kTile], lowest[kTile];
    const Vec<T>* all = outputs(first, 0);
    for (Index t = 0; t < steps; ++t) {
      Vec<T> high = all[t], low = high;
      FASTCL_UNROLL
      for (Index f = 1; f < kRivals; ++f) {
        high = most(high, all[f * kTile + t]);
        low = least(low, all[f * kTile + t]);
      }
      highest[t] = high - margin;
      lowest[t] = low + margin;
    }
    for (Index f = 0; f < kRivals; ++f) {
      const Vec<T>* y = outputs(first, f);
      const T* levels = weight + (kRivals * kTaps + f * kLevels) * columns;
      const Vec<T> rise = sizes[f] * T(1 / kSteepness);
      Vec<T> feet[kLevels], sums[kLevels + 2] = {};
      for (Index q = 0; q < kLevels; ++q) {
        feet[q] = sizes[f] * (load(levels + q * columns) - T(0.5 / kSteepness));
      }
      for (Index t = 0; t < steps; ++t) {
        FASTCL_UNROLL
        for (Index q = 0; q < kLevels; ++q) sums[q] += least(most(y[t] - feet[q], zero), rise);
        sums[kLevels] += most(y[t], zero) * most(y[t] - highest[t], zero);
        sums[kLevels + 1] += most(lowest[t] - y[t], zero);
      }
      for (Index i = 0; i < kLevels + 2; ++i) totals[f][i] += sums[i];
    }
  }
  for (Index f = 0; f < kRivals; ++f) {
    totals[f][kLevels] /= size;
    const Vec<T> own = T(kSteepness / count) / sizes[f];
    const Vec<T> common = T(kSteepness / count) / size;
    for (Index i = 0; i < kLevels + 2; ++i) {
      store(pooled + (i * kRivals + f) * columns, totals[f][i] * (i < kLevels ? own : common));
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
    const RowBuffer<T> buffer(length + 2 * margin + kConvolvedAtOnce, kLanes<T>);
    const Rows<T> signal = buffer.from_row(margin);
    const RowBuffer<T> kept(kRivals * smaller(ceil_div(length, kTile) * kTile, kKept), kLanes<T>);
    for (Index v = part; v < vectors; v += parts) {
      const Index first = v * kLanes<T>, kind = p.kinds[first / kGroup];
      const Index dilation = smaller(p.dilations[first / kGroup], length);
      const Index reach = kTaps / 2 * dilation;
      const Index trimmed = (kind & kTrims) && length > 2 * reach + 1 ? reach : 0;
      mix_signal(p, p.x + row * p.steps * p.channels, length, p.weight + first, kind & kDifferences,
                 signal);
      hold_contests(signal[trimmed], length - 2 * trimmed, dilation,
                    p.weight + p.channels * p.contests + first, p.contests,
                    reinterpret_cast<Vec<T>*>(kept[0]),
                    p.pooled + row * (kLevels + 2) * kRivals * p.contests + first);
    }
  });
}

}  // namespace
}  // namespace fastcl::cpu
