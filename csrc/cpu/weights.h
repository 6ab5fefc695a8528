// A weight matrix, made ready for the products of one call. Nothing is kept for the next call,
// since a cached copy could go stale unseen.
#pragma once

#include "cpu/in_place.h"
#include "cpu/matmul.h"
#include "cpu/packing.h"

namespace fastcl::cpu {
namespace {

// What a call will do with its weights.
struct Usage {
  Index batch, steps;
  bool in_bfloat16;
};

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
        const RowScratch<Pair> pairs(rows, pairs_.depth);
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
    const Index most_steps = usage.batch <= kTileRows ? 5 : usage.batch <= 64 ? 2 : 0;
    return usage.steps <= most_steps ? kInPlace : kPacked;
  }

  const Matrix<T> matrix_;
  const Form form_;
  const Packed<T> packed_;
  const Packed<Pair> pairs_;
};

}  // namespace
}  // namespace fastcl::cpu
