// The inner loop of the projection's Gram matrix, in either precision.
#pragma once

#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

constexpr int kGramTile = kRegisters == 32 ? 4 : 3;  // Its sums and operands fit the registers.

// Adds the products of kGramTile rows with as many others, lane by lane, to `lanes`. A tile on the
// diagonal skips its upper half, and with kAhead it asks for the columns that far ahead.
template <bool kIsDiagonal, Index kColumns, Index kAhead, class T, class RowList>
void add_gram_tile(RowList left, RowList right, Index first, T* lanes) {
  Vec<T> sums[kGramTile][kGramTile] = {};
  for (Index c = first; c < first + kColumns; c += kLanes<T>) {
    FASTCL_UNROLL
    for (int a = 0; a < kGramTile; ++a) {
      if (kIsDiagonal && kAhead > 0) __builtin_prefetch(left[a] + c + kAhead, 0, 2);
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
      T* own = lanes + (a * kGramTile + b) * kLanes<T>;
      store(own, load(own) + sums[a][b]);
    }
  }
}

// Calls `add(i, j, sum)` for the lower triangle of an [n, n] matrix, and empties its tiles.
template <class T, class Add>
void flush_tiles(Rows<T> lanes, Index n, const Add& add) {
  for (Index i = 0; i < n; ++i) {
    const Index first_tile = i / kGramTile * (i / kGramTile + 1) / 2;
    for (Index j = 0; j <= i; ++j) {
      const Index entry = i % kGramTile * kGramTile + j % kGramTile;
      T* own = lanes[first_tile + j / kGramTile] + entry * kLanes<T>;
      add(i, j, sum_lanes<T>(load(own)));
      store(own, Vec<T>{});
    }
  }
}

}  // namespace
}  // namespace fastcl::cpu
