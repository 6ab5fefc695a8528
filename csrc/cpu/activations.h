// The exponential on vectors, and what is built on it: tanh and the sigmoid.
#pragma once

#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

template <class T>
struct FloatFormat;

// kDegree is where the Taylor series of exp(r) - 1, for |r| <= ln(2) / 2, falls below rounding.
template <>
struct FloatFormat<float> {
  using Bits = std::uint32_t;
  static constexpr int kFractionBits = 23, kExponentBias = 127, kDegree = 7;
};

template <>
struct FloatFormat<double> {
  using Bits = std::uint64_t;
  static constexpr int kFractionBits = 52, kExponentBias = 1023, kDegree = 13;
};

template <int N>
constexpr double kInverseFactorial = kInverseFactorial<N - 1> / N;
template <>
constexpr double kInverseFactorial<0> = 1;

// 1/N! + r/(N+1)! + r^2/(N+2)! + ..., two terms at a time to shorten the dependency chain.
template <class T, int N>
FASTCL_INLINE Vec<T> taylor_tail(Vec<T> r, Vec<T> r2) {
  const Vec<T> pair = T(kInverseFactorial<N>) + r * T(kInverseFactorial<N + 1>);
  if constexpr (N + 1 >= FloatFormat<T>::kDegree) {
    return pair;
  } else {
    return pair + r2 * taylor_tail<T, N + 2>(r, r2);
  }
}

// exp(x) = power * (1 + rest), where power is a power of two that T must be able to hold.
template <class T>
struct Exponential {
  FASTCL_INLINE explicit Exponential(Vec<T> x) {
    using Format = FloatFormat<T>;
    using Bits = Vec<typename Format::Bits>;
    constexpr double kLn2 = 0.693147180559945309417;
    // x = n ln(2) + r. Adding kShift rounds n and leaves its biased value in the lowest bits.
    // ln(2) is rounded to T, which costs n ulps where the callers' slopes have fallen by 2^-n.
    constexpr T kShift =
        T(1.5) * (std::uint64_t{1} << Format::kFractionBits) + Format::kExponentBias;
    const Vec<T> shifted = x * T(1 / kLn2) + kShift;
    const Vec<T> r = x - (shifted - kShift) * T(kLn2), r2 = r * r;
    power = (Vec<T>)((Bits)shifted << Format::kFractionBits);
    rest = r + r2 * taylor_tail<T, 2>(r, r2);
  }

  Vec<T> power, rest;
};

// exp(x) - 1, accurate near zero. x is cut to [-40, 40]: tanh and the sigmoid have saturated by
// then, and the product of two results still fits a float. NaN passes through.
template <class T>
FASTCL_INLINE Vec<T> exp_minus_one(Vec<T> x) {
  const Vec<T> low = splat(T(-40)), high = splat(T(40));
  x = low > x ? low : x;
  x = high < x ? high : x;
  const Exponential<T> e(x);
  return e.power * e.rest + (e.power - T(1));
}

// For x up to 80. It gives 0 for what T could not hold, and NaN passes through.
template <class T>
FASTCL_INLINE Vec<T> exp(Vec<T> x) {
  const Exponential<T> e(x);
  return x < splat(T(sizeof(T) == 4 ? -85 : -400)) ? Vec<T>{} : e.power * e.rest + e.power;
}

// log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)).
template <class T>
FASTCL_INLINE Vec<T> log_one_plus(Vec<T> x) {
  constexpr int kTerms = sizeof(T) == 4 ? 7 : 16;
  const Vec<T> w = x / (x + T(2)), w2 = w * w;
  Vec<T> sum{};
  FASTCL_UNROLL
  for (int n = kTerms - 1; n >= 0; --n) sum = sum * w2 + T(2.0 / (2 * n + 1));
  return w * sum;
}

template <class T>
FASTCL_INLINE Vec<T> tanh(Vec<T> x) {
  const Vec<T> e = exp_minus_one<T>(x + x);
  return e / (e + T(2));
}

template <class T>
FASTCL_INLINE Vec<T> sigmoid(Vec<T> x) {
  return T(1) / (exp_minus_one<T>(-x) + T(2));
}

// sigmoid(gate) * tanh(x), with one division.
template <class T>
FASTCL_INLINE Vec<T> gated_tanh(Vec<T> gate, Vec<T> x) {
  const Vec<T> e = exp_minus_one<T>(x + x);
  return e / ((e + T(2)) * (exp_minus_one<T>(-gate) + T(2)));
}

}  // namespace
}  // namespace fastcl::cpu
