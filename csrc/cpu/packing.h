// Copies a weight matrix into the panels of matmul.h. Each function fills the given columns.
#pragma once

#include "cpu/matmul.h"
#include "cpu/transpose.h"

namespace fastcl::cpu {
namespace {

// The [depth, width] matrix of a product. If it is transposed, it lies in memory as [width, depth].
template <class T>
struct Matrix {
  const T* data;
  Index depth, width;
  bool is_transposed = false;
};

// Copies `count` rows of a transposed matrix into one column of vectors.
template <class W>
void pack_column(Panels<W> target, Index column, Rows<const W> source, Index count) {
  W* first = target.at(0, column);
  for (Index k = 0; count < kLanes<W> && k < target.depth; ++k) {
    store(first + k * kPanelWidth<W>, Vec<W>{});
  }
  transpose(first, kPanelWidth<W>, source.data, source.stride, count, target.depth);
}

// Stores `read(k, column)` for all rows. A band of them at a time fills whole runs of each panel.
template <class W, class Read>
void pack_rows(Panels<W> target, Span columns, const Read read) {
  constexpr Index kBand = 8;
  for (Index first = 0; first < target.depth; first += kBand) {
    const Index end = smaller(first + kBand, target.depth);
    for (Index column = columns.first; column < columns.end; column += kPanelWidth<W>) {
      W* panel = target.at(first, column);
      for (Index k = first; k < end; ++k, panel += kPanelWidth<W>) {
        FASTCL_UNROLL
        for (Index i = 0; i < kPanelWidth<W>; i += kLanes<W>) {
          if (column + i < columns.end) store(panel + i, read(k, column + i));
        }
      }
    }
  }
}

template <class T>
void pack(Panels<T> target, Matrix<T> matrix, Span columns) {
  const auto [data, depth, width, is_transposed] = matrix;
  if (!is_transposed) {
    const Rows<const T> rows{data, width};
    return pack_rows(target, columns, [=](Index k, Index column) {
      return load_part(rows[k], column, rows.stride);
    });
  }
  for (Index column = columns.first; column < columns.end; column += kLanes<T>) {
    const Index count = smaller(kLanes<T>, width - column);
    pack_column<T>(target, column, {data + column * depth, depth}, count);
  }
}

// Row k is paired with the one half the depth further on, as in `pair_halves`.
inline void pack(Panels<Pair> target, Matrix<float> matrix, Span columns) {
  const Index depth = matrix.depth, width = matrix.width, half = target.depth;
  if (!matrix.is_transposed) {
    const Rows<const float> rows{matrix.data, width};
    return pack_rows(target, columns, [=](Index k, Index column) {
      const Vec<float> high =
          half + k < depth ? load_part(rows[half + k], column, width) : Vec<float>{};
      return paired(load_part(rows[k], column, width), high);
    });
  }
  const RowScratch<Pair> pairs(kLanes<Pair>, half);
  for (Index column = columns.first; column < columns.end; column += kLanes<Pair>) {
    const Index count = smaller(kLanes<Pair>, width - column);
    for (Index i = 0; i < count; ++i)
      pair_halves(pairs[i], matrix.data + (column + i) * depth, depth);
    pack_column<Pair>(target, column, pairs, count);
  }
}

}  // namespace
}  // namespace fastcl::cpu
