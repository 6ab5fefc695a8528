// The inner loop of the projection's Gram matrix, in either precision.
#pragma once

#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

using Doubles = Vec<double>;
constexpr Index kDoubleLanes = kLanes<double>;
constexpr int kGramTile = kRegisters == 32 ? 4 : 3;  // Its sums and operands fit the registers.

template <class T>
FASTCL_INLINE Doubles widen(const T* source) {
  if constexpr (sizeof(T) == 4) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(0xFF, _mm256_loadu_ps(source));
#elif defined(FASTCL_AVX2)
    return _mm256_cvtps_pd(_mm_loadu_ps(source));
#endif
  }
  Doubles values;
  FASTCL_UNROLL
  for (Index lane = 0; lane < kDoubleLanes; ++lane) values[lane] = source[lane];
  return values;
}

// Adds the products of kGramTile rows with as many others, lane by lane, to `lanes`. A tile on the
// diagonal skips its upper half.
template <bool kIsDiagonal, Index kColumns, class T, class RowList>
void add_gram_tile(RowList left, RowList right, Index first, T* lanes) {
  Vec<T> sums[kGramTile][kGramTile] = {};
  for (Index c = first; c < first + kColumns; c += kLanes<T>) {
    FASTCL_UNROLL
    for (int a = 0; a < kGramTile; ++a) {
      FASTCL_UNROLL
      for (int b = 0; b < (kIsDiagonal ? a + 1 : kGramTile); ++b) {
        sums[a][b] += load(left[a] + c) * load((kIsDiagonal ? left : right)[b] + c);
      }
    }
  }
  FASTCL_UNROLL
  for (int a = 0; a < kGramTile; ++a) {
    FASTCL_UNROLL
    for (int b = 0; b < (kIsDiagonal ? a + 1 : kGramTile); ++b) {
      T* total = lanes + (a * kGramTile + b) * kLanes<T>;
      store(total, load(total) + sums[a][b]);
    }
  }
}

// Calls `add(i, j, sum)` for the lower triangle of an [n, n] matrix, and empties its tiles.
template <class Add>
void flush_tiles(Rows<double> lanes, Index n, const Add& add) {
  for (Index i = 0; i < n; ++i) {
    const Index first_tile = i / kGramTile * (i / kGramTile + 1) / 2;
    for (Index j = 0; j <= i; ++j) {
      const Index entry = i % kGramTile * kGramTile + j % kGramTile;
      double* sums = lanes[first_tile + j / kGramTile] + entry * kDoubleLanes;
      add(i, j, sum_lanes<double>(load(sums)));
      store(sums, Doubles{});
    }
  }
}

}  // namespace
}  // namespace fastcl::cpu
