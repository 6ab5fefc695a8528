// Products that read a weight matrix where torch keeps it, for calls too short to repay packing.
#pragma once

#include "cpu/matmul.h"
#include "cpu/packing.h"
#include "cpu/transpose.h"

namespace fastcl::cpu {
namespace {

// out = start + in * weights, where `weights` is [depth, width] or its transpose.
template <class T>
struct PlainProduct {
  Rows<T> out;
  Rows<const T> start, in, weights;
  Index depth;
};

// R rows of such a product, from left to right, for as long as V vectors fit the `width`. With V =
// 1 the last may be a part. Returns the first column that is left.
template <int R, int V, class T>
__attribute__((noinline)) Index multiply_band(const PlainProduct<T> p, Index column, Index width) {
  for (; column + (V == 1 ? 1 : V * kLanes<T>) <= width; column += V * kLanes<T>) {
    Vec<T> sums[R][V];
    load_tile(sums, p.start.from_column(column));
    const T* weights = p.weights.data + column;
    for (Index k = 0; k < p.depth; ++k, weights += p.weights.stride) {
      const auto weight = [&](int v) {
        return V == 1 ? load_part(weights, 0, width - column) : load(weights + v * kLanes<T>);
      };
      add_outer_product(sums, [&](int r) { return p.in[r][k]; }, weight);
    }
    store_tile(p.out.from_column(column), sums);
  }
  return column;
}

// The same for `rows` <= R, and for all columns.
template <int R = kTileRows, class T>
void multiply_short_band(const PlainProduct<T>& p, Index rows, Index width) {
  if constexpr (R > 1) {
    if (rows < R) return multiply_short_band<R - 1>(p, rows, width);
  }
  constexpr int kVectors = R == 1 ? 8 : R <= 3 && kTileRows > 3 ? 4 : kPanel;
  const Index rest = multiply_band<R, kVectors>(p, 0, width);
  if (rest < width) multiply_band<R, 1>(p, rest, width);
}

// Takes a `band` of the weights' rows at a time, each from left to right.
template <class T>
void multiply_in_bands(const PlainProduct<T>& p, Index rows, Span columns, Index band) {
  const Index width = columns.end - columns.first;
  // Beside another thread's sums, they would be prefetched back and forth with every band.
  const RowScratch<T> scratch(rows, width + kLanes<T>);
  const Rows<T> partial = scratch;
  const Rows<const T> weights = p.weights.from_column(columns.first);
  const RowTiles tiles(rows);
  Index k = 0;
  do {
    const Index depth = smaller(band, p.depth - k);
    const Rows<const T> start = k == 0 ? p.start.from_column(columns.first) : partial;
    const Rows<T> out = k + depth == p.depth ? p.out.from_column(columns.first) : partial;
    for (Index tile = 0, row = 0; tile < tiles.count; row += tiles.height(tile++)) {
      const Rows<const T> in = p.in.from_row(row).from_column(k);
      multiply_short_band<kTileRows, T>(
          {out.from_row(row), start.from_row(row), in, weights.from_row(k), depth},
          tiles.height(tile), width);
    }
    k += depth;
  } while (k < p.depth);
}

// Packs one small block of the weights at a time, which stays in the cache while all rows use it.
template <class T>
void multiply_in_blocks(const PlainProduct<T>& p, Index rows, Span columns) {
  constexpr Index kDepth = 128, kWidth = 256 / sizeof(T);
  const Packed<T> block(kDepth, kWidth);
  for (Index k = 0; k < p.depth; k += kDepth) {
    const Panels<T> panels{block.at(0, 0), smaller(kDepth, p.depth - k)};
    for (Index first = columns.first; first < columns.end; first += kWidth) {
      const Index width = smaller(kWidth, columns.end - first);
      const Rows<const T> source = p.weights.from_row(k).from_column(first);
      pack_rows(panels, {0, width},
                [=](Index i, Index column) { return load_part(source[i], column, width); });
      const Rows<T> out = p.out.from_column(first);
      const Rows<const T> start = k == 0 ? p.start.from_column(first) : out;
      multiply_many<false, T, T>({out, start, p.in.from_column(k), panels}, rows, {0, width});
    }
  }
}

// For weights of [depth, width], with the bits of the packed product. It never goes down a whole
// column, whose values would all fall into a few sets of the cache.
template <class T>
void multiply_by_rows(const PlainProduct<T>& p, Index rows, Span columns) {
  // A band fills half of an L1 cache, or has as many rows as that has ways.
  const Index band = larger(8, (16 << 10) / (p.weights.stride * sizeof(T)));
  // With a thin band, many rows would spend their time on loading and storing their sums.
  const bool is_thin = band < smaller(16, p.depth);
  if (is_thin && rows > 2 * kTileRows) return multiply_in_blocks(p, rows, columns);
  multiply_in_bands(p, rows, columns, band);
}

// A tile of dot products is one square of transpose.h wide, and so never passes a vector's end.
template <class T>
constexpr int kDots = 16 / sizeof(T);
constexpr int kDotRows = kRegisters == 32 ? 4 : kVectorBytes == 32 ? 3 : 2;

// target[i] = start[i] + the sum of the lanes of sums[i]
template <class T>
FASTCL_INLINE void add_lane_sums(T* target, const T* start, const Vec<T>* sums) {
  typename VectorOf<T, 16>::type square[kDots<T>], total;
  FASTCL_UNROLL
  for (int i = 0; i < kDots<T>; ++i) square[i] = folded<T, kVectorBytes>(sums[i]);
  transpose_square<T>(square);
  std::memcpy(&total, start, sizeof total);
  FASTCL_UNROLL
  for (int i = 0; i < kDots<T>; ++i) total += square[i];
  std::memcpy(target, &total, sizeof total);
}

// kDots columns of R rows. Past the matrix's last column, it repeats that one.
template <int R, class T>
__attribute__((noinline)) void dot_tile(const PlainProduct<T>& p, Index row, Index column,
                                        Index end) {
  const Rows<const T> in = p.in.from_row(row);
  const T* weights[kDots<T>];
  FASTCL_UNROLL
  for (int c = 0; c < kDots<T>; ++c) weights[c] = p.weights[smaller(column + c, end - 1)];

  Vec<T> sums[R][kDots<T>] = {};
  const auto add_terms = [&](const auto& read) __attribute__((always_inline)) {
    Vec<T> values[R];
    FASTCL_UNROLL
    for (int r = 0; r < R; ++r) values[r] = read(in[r]);
    FASTCL_UNROLL
    for (int c = 0; c < kDots<T>; ++c) {
      const Vec<T> weight = read(weights[c]);
      FASTCL_UNROLL
      for (int r = 0; r < R; ++r) sums[r][c] += values[r] * weight;
    }
  };
  Index k = 0;
  for (const Index depth = p.depth; k + kLanes<T> <= depth; k += kLanes<T>) {
    add_terms([&](const T* array) { return load(array + k); });
  }
  if (k < p.depth) add_terms([&](const T* array) { return load_lanes(array + k, p.depth - k, 1); });

  FASTCL_UNROLL
  for (int r = 0; r < R; ++r) {
    add_lane_sums(p.out[row + r] + column, p.start[row + r] + column, sums[r]);
  }
}

template <int R = kDotRows, class T>
FASTCL_INLINE void dot_short(const PlainProduct<T>& p, Index row, Index rows, Index column,
                             Index end) {
  if constexpr (R > 1) {
    if (rows < R) return dot_short<R - 1>(p, row, rows, column, end);
  }
  dot_tile<R>(p, row, column, end);
}

// For weights of [width, depth], as dot products.
template <class T>
void multiply_by_columns(const PlainProduct<T>& p, Index rows, Span columns) {
  for (Index column = columns.first; column < columns.end; column += kDots<T>) {
    for (Index row = 0; row < rows; row += kDotRows) {
      dot_short(p, row, rows - row, column, columns.end);
    }
  }
}

}  // namespace
}  // namespace fastcl::cpu
