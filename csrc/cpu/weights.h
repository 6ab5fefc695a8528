// A weight matrix, made ready for the products of one call. Nothing is kept for the next call,
// since a cached copy could go stale unseen.
#pragma once

#include "cpu/in_place.h"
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

// What a call will do with its weights.
struct Usage {
  Index batch, steps;
  bool in_bfloat16;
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

template <class T>
class Weights {
 public:
  // Each thread packs the columns that `team.split` will give it again.
  Weights(Matrix<T> matrix, Usage usage, const Team& team)
      : matrix_(matrix),
        form_(form_for(matrix, usage)),
        packed_(form_ == kPacked ? matrix.depth : 0, matrix.width),
        pairs_(form_ == kPaired ? ceil_div(matrix.depth, 2) : 0, matrix.width) {
    if (form_ == kInPlace || matrix.depth == 0) return;
    team.split(matrix.width, kPanelWidth<T>, [&](Span columns) {
      if constexpr (sizeof(T) == sizeof(Pair)) {
        if (form_ == kPaired) return pack(pairs_, matrix, columns);
      }
      pack<T>(packed_, matrix, columns);
    });
  }

  // out = start + in * weights, for the `columns` from the start of a panel. It writes whole
  // vectors. `step` only sets the direction in which the weights are read.
  void multiply(Rows<T> out, Rows<const T> start, Rows<const T> in, Index rows, Span columns,
                Index step = 0) const {
    const bool is_backwards = step % 2 == 0;
    if (form_ == kPacked) {
      return cpu::multiply<T, T>({out, start, in, packed_}, rows, columns, is_backwards);
    }
    const auto [data, depth, width, is_transposed] = matrix_;
    if constexpr (sizeof(T) == sizeof(Pair)) {
      if (form_ == kPaired) {
        const RowScratch<Pair> pairs(rows, pairs_.Panels<Pair>::depth);
        for (Index r = 0; r < rows; ++r) pair_halves(pairs[r], in[r], depth);
        return cpu::multiply<T, Pair>({out, start, pairs, pairs_}, rows, columns, is_backwards);
      }
    }
    if (is_transposed) {
      multiply_by_columns<T>({out, start, in, {data, depth}, depth}, rows, columns);
    } else {
      multiply_by_rows<T>({out, start, in, {data, width}, depth}, rows, columns);
    }
  }

 private:
  enum Form { kInPlace, kPacked, kPaired };

  // Packing takes about as long as five readings of the matrix, and speeds each later one a little.
  static Form form_for(Matrix<T> matrix, Usage usage) {
    if (usage.in_bfloat16) return kPaired;
    if (matrix.is_transposed) {  // Short dot products spend their time on adding up lanes.
      return usage.batch * usage.steps <= smaller(32, matrix.depth / 4) ? kInPlace : kPacked;
    }
    return usage.steps * ceil_div(usage.batch, 8) <= 5 ? kInPlace : kPacked;
  }

  const Matrix<T> matrix_;
  const Form form_;
  const Packed<T> packed_;
  const Packed<Pair> pairs_;
};

}  // namespace
}  // namespace fastcl::cpu
