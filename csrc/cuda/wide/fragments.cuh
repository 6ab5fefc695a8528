// Products on tensor cores, of weights in a warp's registers with the states of 8 rows.
//
// A number is a word of two halves: its rounded value, and what that rounding lost. Two bfloat16
// keep 16 bits of a float32, and its whole range.
//
// In the operand, a uint4 is four neighbouring inputs of one row: their high halves, then their low
// ones. For each 16 inputs, lane 4g + q takes inputs 4q to 4q + 3 of row g. It gets outputs 2g and
// 2g + 1 of rows 2q and 2q + 1. Those are the PTX manual's fragments, with both axes renumbered.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/wide/ptx.cuh"

namespace fastcl::cuda {

using Word = std::uint32_t;

constexpr int kFragment = 16;  // the side of a fragment of weights
constexpr int kRows = 8;

// The type of a word's halves, and how many of them a weight of type T takes.
template <class T>
using HalfOf = std::conditional_t<std::is_same_v<T, float>, BFloat16, T>;
template <class T>
constexpr int kHalves = sizeof(T) / 2;

__device__ inline float widened(float value) { return value; }
__device__ inline void store(float& target, float value) { target = value; }

template <class T>
__device__ Word split(float value) {
  HalfOf<T> high, low;
  store(high, value);
  store(low, value - widened(high));
  return Word{high.bits} << 16 | low.bits;
}

__device__ inline Word highs(Word a, Word b) { return __byte_perm(a, b, 0x7632); }
__device__ inline Word lows(Word a, Word b) { return __byte_perm(a, b, 0x5410); }

__device__ inline uint4 as_operand(uint4 w) {
  return {highs(w.x, w.y), highs(w.z, w.w), lows(w.x, w.y), lows(w.z, w.w)};
}

// The uint4 that holds an input of a row.
__device__ inline int operand_index(int input, int row) {
  return input / kFragment * kWarp + row * 4 + input % kFragment / 4;
}

__device__ inline void put(uint4* operand, int input, int row, Word word) {
  auto* halves = reinterpret_cast<std::uint16_t*>(operand + operand_index(input, row));
  halves[input % 4] = word >> 16;
  halves[4 + input % 4] = word & 0xffff;
}

// A lane's part of a fragment, whose entries are `weight(output, input)`. `half` 0 is the high one.
template <class T, class Weight>
__device__ uint4 fragment(int lane, int half, const Weight& weight) {
  const auto pair = [&](int output, int input) {
    output += lane / 4 * 2;
    input += lane % 4 * 4;
    const Word first = split<T>(weight(output, input)),
               second = split<T>(weight(output, input + 1));
    return half == 0 ? highs(first, second) : lows(first, second);
  };
  return {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
}

// Writes a lane's outputs into `sums[row][output]`. `pair` is half of the first one's index.
template <int kColumns>
__device__ void spread(float (&sums)[kRows][kColumns], int pair, float4 values) {
  const int row = threadIdx.x % 4 * 2;
  *reinterpret_cast<float2*>(&sums[row][2 * pair]) = {values.x, values.z};
  *reinterpret_cast<float2*>(&sums[row + 1][2 * pair]) = {values.y, values.w};
}

// One warp's kOut x kIn fragments. The operand's low halves count if `kSplitsOperand`.
template <class T, int kOut, int kIn, bool kSplitsOperand>
class Fragments {
 public:
  // The packed weights are [outputs, inputs, halves, lanes], with `inputs` fragments in a row.
  __device__ __forceinline__ Fragments(const uint4* packed, int inputs, int first_out,
                                       int first_in) {
    packed += (first_out * inputs + first_in) * kHalves<T> * kWarp + threadIdx.x % kWarp;
#pragma unroll
    for (int m = 0; m < kOut; ++m) {
#pragma unroll
      for (int i = 0; i < kIn * kHalves<T>; ++i) {
        weights_[m][i] = packed[(m * inputs * kHalves<T> + i) * kWarp];
      }
    }
  }

  // Calls `use(pair, values)` for this lane's outputs of each row of fragments, as for `spread`.
  template <class Use>
  __device__ __forceinline__ void multiply(const uint4* operand, const Use& use) const {
    // An `mma` waits for the one before it on the same sums, so keep four sums going.
    constexpr int kChains = kOut >= 4 ? 1 : 4 / kOut, kTerms = kHalves<T> + kSplitsOperand;
    float4 sums[kOut][kChains] = {};
#pragma unroll
    for (int k = 0; k < kIn; ++k) {
      const uint4 b = operand[k * kWarp + threadIdx.x % kWarp];
      // High by high, high by low, and low by high.
#pragma unroll
      for (int term = 0; term < kTerms; ++term) {
#pragma unroll
        for (int m = 0; m < kOut; ++m) {
          mma(HalfOf<T>{}, sums[m][(k * kTerms + term) % kChains],
              weights_[m][k * kHalves<T> + term / 2], term == 1 ? b.z : b.x, term == 1 ? b.w : b.y);
        }
      }
    }
#pragma unroll
    for (int m = 0; m < kOut; ++m) {
      float4 total = sums[m][0];
#pragma unroll
      for (int chain = 1; chain < kChains; ++chain) {
        const float4 part = sums[m][chain];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      use(m * kFragment / 2 + threadIdx.x % kWarp / 4, total);
    }
  }

 private:
  static_assert(kSplitsOperand || kHalves<T> == 1, "split weights need a split operand");

  uint4 weights_[kOut][kIn * kHalves<T>];
};

}  // namespace fastcl::cuda
