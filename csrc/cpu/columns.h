// All features of a sequence in one call, as `SequenceFeatures` composes them from separate ops.
// A sequence's signals stay in the cache, and its columns never depend on the rest of its batch.
#pragma once

#include <cmath>

#include "cpu/contest.h"
#include "cpu/standardize.h"

namespace fastcl::cpu {
namespace {

constexpr double kPi = 3.14159265358979323846;

// Adds `inputs` [count] times `weight` [count, width] to `sums`.
template <class T>
void add_product(const T* inputs, Index count, const float* weight, Index width,
                 float* __restrict sums) {
  for (Index i = 0; i < count; ++i) {
    const float input = float(inputs[i]);
    for (Index j = 0; j < width; ++j) sums[j] += input * weight[i * width + j];
  }
}

// Turns the angles at `cosines` into their cosines, and writes their sines after them.
void write_waves(const Waves& waves, float* __restrict cosines) {
  constexpr float kRounder = 12582912;  // A float of this size has no fraction.
  float* __restrict sines = cosines + waves.count;
  for (Index j = 0; j < waves.count; ++j) {
    const float turns = cosines[j] * float(0.5 / kPi);
    const float half = (turns - ((turns + kRounder) - kRounder)) * float(kPi);
    // Taylor's series for half the angle, which is within a quarter turn.
    float sine = 1, cosine = 1;
    FASTCL_UNROLL
    for (int k = 12; k > 0; k -= 2) {
      sine = 1 - sine * half * half * (1.0f / (k * (k + 1)));
      cosine = 1 - cosine * half * half * (1.0f / (k * (k - 1)));
    }
    sine *= half;
    cosines[j] = (1 - 2 * sine * sine) * waves.heights[j];
    sines[j] = 2 * sine * cosine * waves.heights[j];
  }
}

void write_outline(const Waves& waves, Index terms, const float* x, Index length, Index channels,
                   float* columns) {
  // Each term's cosine goes from step to step by Chebyshev's recurrence.
  double factor[kMostTerms], now[kMostTerms], before[kMostTerms];
  for (Index k = 0; k < kMostTerms; ++k) {
    const double half = std::cos(kPi * k / length / 2);
    factor[k] = 4 * half * half - 2;
    now[k] = before[k] = half / length;
  }
  const RowBuffer<double> sums(channels, kMostTerms), outline(1, terms * channels);
  for (Index t = 0; t < length; ++t) {
    for (Index d = 0; d < channels; ++d) {
      for (Index k = 0; k < kMostTerms; ++k) sums[d][k] += now[k] * x[t * channels + d];
    }
    for (Index k = 0; k < kMostTerms; ++k) {
      const double next = factor[k] * now[k] - before[k];
      before[k] = now[k];
      now[k] = next;
    }
  }
  for (Index i = 0; i < terms * channels; ++i) outline[0][i] = sums[i % channels][i / channels];
  for (Index j = 0; j < waves.count; ++j) columns[j] = 0;
  add_product(outline[0], terms * channels, waves.weight, waves.count, columns);
  write_waves(waves, columns);
}

template <class T>
void write_levels(const Columns<T>& p, const double* summary, double log_length, float* columns) {
  const Index D = p.channels, count = p.levels.count, spreads = kSpreadRows * D;
  float* __restrict powers = columns + count;
  for (Index j = 0; j < 2 * count; ++j) columns[j] = j < count ? 0 : float(kSmallest);
  add_product(summary + (kSummaryRows - 2) * D, D, p.directions, count, columns);
  add_product(summary + (kSummaryRows - 1) * D, D, p.runs, count, powers);
  for (Index j = 0; j < count; ++j) columns[j] /= __builtin_sqrtf(powers[j]);
  add_product(summary + D, spreads, p.levels.weight, count, columns);
  add_product(&log_length, 1, p.levels.weight + spreads * count, count, columns);
  write_waves(p.levels, columns);
}

template <class T>
void write_columns(const Columns<T>& p, Index row, int threads) {
  const Index D = p.channels;
  const Index length = p.lengths[row] < 1 ? 1 : smaller(p.lengths[row], p.steps);
  const RowBuffer<float> signals(3, length * D);
  const RowBuffer<double> summary(1, kSummaryRows * D);
  float *apart = signals[0], *differences = signals[1], *together = signals[2];
  standardize(p.x + row * p.steps * D, length, D, apart, differences, together, summary[0]);

  float* next = p.columns + row * p.width;
  const Filters& contests = p.contests;
  pool_contests<float>({1, length, D, contests.count, &length, contests.dilations,
                        contests.settings, apart, contests.weight, next},
                       threads);
  next += kLevels * kRivals * contests.count;
  for (Index j = 0; j < 2 * kRivals * contests.count; ++j) {
    next[j] = __builtin_sqrtf(next[j] + kUnderRoot);
  }
  next += 2 * kRivals * contests.count;

  const auto write_patterns = [&](const Filters& filters, const float* signal) {
    pool_convolutions<float>({1, length, D, filters.count, &length, filters.dilations,
                              filters.settings, signal, filters.weight, next},
                             threads);
    next += 2 * kThresholds * filters.count;
  };
  write_patterns(p.slopes, differences);
  write_patterns(p.patterns, together);

  write_outline(p.outline, p.terms, together, length, D, next);
  next += 2 * p.outline.count;
  const double log_length = std::log(double(length));
  write_levels(p, summary[0], log_length, next);
  next += 2 * p.levels.count;

  T* plain = p.plain + row * p.plain_width;
  for (Index j = 0; j < p.plain_width; ++j) {
    plain[j] = T(j + 1 < p.plain_width ? summary[0][j] : log_length);
    next[j] = float(plain[j]);
  }
}

template <class T>
void sequence_columns(const Columns<T>& p, int threads) {
  // Threads share a sequence only where there are too few to go round.
  const bool is_shared = p.batch < threads;
  parallel_for(p.batch, is_shared ? 1 : useful_threads(threads, 1e3 * p.batch * p.width),
               [&](Index row) { write_columns(p, row, is_shared ? threads : 1); });
}

}  // namespace
}  // namespace fastcl::cpu
