// Products in bfloat16, with sums in float32. One instruction multiplies two pairs of numbers in
// each lane, and adds both products to that lane's sum.
#pragma once

#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

// Two bfloat16 numbers. Both sides of a product may pair any two of its terms, if they agree.
using Pair = std::uint32_t;

// To the nearest bfloat16, with ties to even. The lower half of each lane is left as it falls.
FASTCL_INLINE Vec<Pair> rounded(Vec<float> values) {
  const Vec<Pair> bits = (Vec<Pair>)values;
  constexpr Pair kQuiet = 0x400000;
  return values == values ? bits + 0x7FFF + (bits >> 16 & 1) : bits | kQuiet;
}

FASTCL_INLINE Vec<Pair> paired(Vec<float> low, Vec<float> high) {
  return rounded(low) >> 16 | (rounded(high) & 0xFFFF0000);
}

// Pairs each value in the first half of an array with its fellow in the second half.
inline void pair_halves(Pair* target, const float* source, Index count) {
  const Index half = ceil_div(count, 2);
  for (Index i = 0; i < half; i += kLanes<float>) {
    store(target + i, paired(load_part(source, i, half), load_part(source, half + i, count)));
  }
}

FASTCL_INLINE Vec<float> multiply_add(Vec<float> sum, Pair factor, Vec<Pair> weight) {
  const Vec<Pair> factors = splat(factor);
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)factors, (__m512bh)weight);
#else
  // What that instruction does. It is no faster than float32, and lets any processor run the tests.
  sum += (Vec<float>)(factors & 0xFFFF0000) * (Vec<float>)(weight & 0xFFFF0000);
  return sum + (Vec<float>)(factors << 16) * (Vec<float>)(weight << 16);
#endif
}

}  // namespace
}  // namespace fastcl::cpu
