// Measures a sequence against itself, as fastcl/analytic/features/standardize.py does and explains.
// All arithmetic is in double precision, so an offset costs a signal no digits.
#pragma once

#include <cmath>

#include "cpu/convolution.h"

namespace fastcl::cpu {
namespace {

constexpr double kSmallest = 1e-30, kLargest = 1e30, kRounding = 1e-13;
constexpr double kSmoothest = 3e-3, kLeastSwing = 0.25;
constexpr Index kLags[] = {1, 4, 16};

struct Channel {
  double mean, deviation;
};

// Writes one channel's steps less their mean, and at a deviation of 1 unless they are constant.
template <class T>
Channel standardize_channel(const T* x, Index length, Index stride, double* z) {
  const auto at = [&](Index t) { return least(kLargest, most(-kLargest, double(x[t * stride]))); };
  double shift = 0, squares = 0;
  for (Index t = 0; t < length; ++t) shift += z[t] = at(t) - at(0);
  shift /= length;
  for (Index t = 0; t < length; ++t) {
    z[t] -= shift;
    squares += z[t] * z[t];
  }
  const double mean = at(0) + shift, deviation = std::sqrt(squares / length);
  const double floor = kRounding * std::fabs(mean) + kSmallest;
  const double gain = deviation > floor ? 1 / deviation : 0;
  for (Index t = 0; t < length; ++t) z[t] *= gain;
  return {mean, most(floor, deviation)};
}

// Writes all rows of one channel's summary but the last two, which need the other channels.
void summarize_channel(const double* z, Index length, Channel channel, double* summary,
                       Index stride) {
  const auto put = [&](double value) {
    *summary = value;
    summary += stride;
  };
  put(channel.mean);
  put(std::log(channel.deviation));
  for (const Index wanted : kLags) {
    const Index lag = smaller(wanted, length / 2);
    double total = 0;
    for (Index t = lag; t < length; ++t) total += std::fabs(z[t] - z[t - lag]);
    put(std::log(total / (length - lag) + kSmoothest));
  }
  double lowest = 0, highest = 0;
  for (Index t = 0; t < length; ++t) {
    lowest = least(lowest, z[t]);
    highest = most(highest, z[t]);
  }
  put(lowest);
  put(highest);
  const double marks[] = {lowest, highest, 0};
  for (const double mark : marks) {
    put(std::log(std::hypot(channel.mean + mark * channel.deviation, channel.deviation / 2)));
  }
}

void write_differences(const double* z, Index length, float* to, Index stride) {
  double squares = 0;
  for (Index t = 1; t < length; ++t) squares += (z[t] - z[t - 1]) * (z[t] - z[t - 1]);
  const double gain = 1 / most(kSmallest, std::sqrt(squares / length));
  for (Index t = 1; t < length; ++t) to[(t - 1) * stride] = float((z[t] - z[t - 1]) * gain);
  to[(length - 1) * stride] = 0;
}

// The three signals are like `x` [length, D], and the summary is [kSummaryRows, D].
template <class T>
void standardize(const T* x, Index length, Index D, float* apart, float* differences,
                 float* together, double* summary) {
  const RowBuffer<double> z(1, length), deviations(1, D);
  double variance = 0, power = 0;
  for (Index d = 0; d < D; ++d) {
    const Channel channel = standardize_channel(x + d, length, D, z[0]);
    summarize_channel(z[0], length, channel, summary + d, D);
    write_differences(z[0], length, differences + d, D);
    for (Index t = 0; t < length; ++t) apart[t * D + d] = float(z[0][t]);
    deviations[0][d] = channel.deviation;
    variance += channel.deviation * channel.deviation / D;
    power += (channel.mean * channel.mean + channel.deviation * channel.deviation) / D;
  }

  const double gain = std::sqrt(1 / power + kLeastSwing * kLeastSwing / variance);
  for (Index d = 0; d < D; ++d) {
    const double level = summary[d] / std::sqrt(power), deviation = deviations[0][d];
    for (Index t = 0; t < length; ++t) {
      together[t * D + d] = float(level + apart[t * D + d] * (deviation * gain));
    }
    summary[(kSummaryRows - 2) * D + d] = level;
    summary[(kSummaryRows - 1) * D + d] = level * level + deviation * deviation / power;
  }
}

}  // namespace
}  // namespace fastcl::cpu
