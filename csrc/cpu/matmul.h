// A few rows times a weight matrix: the product inside every recurrent step.
#pragma once

#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

// A register tile is kTileRows x kPanel vectors of sums. With its operands it fills the 32
// registers of AVX-512 and NEON, or the 16 of AVX2; SSE also needs room for its products.
constexpr int kPanel = 4;
#if FASTCL_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kTileRows = 6;
#elif FASTCL_VECTOR_BYTES == 32
constexpr int kTileRows = 3;
#else
constexpr int kTileRows = 2;
#endif

// A [depth, width] matrix, copied into panels of kPanel vectors that are each read front to back.
template <class T>
class Packed {
 public:
  Packed(Index depth, Index width)
      : depth(depth),
        vectors(vectors_for<T>(width)),
        scratch_(ceil_div(vectors, kPanel) * kPanel * depth * kVectorBytes) {}

  // Copies in a [rows, width] block whose corner goes to `first_row` and `first_vector`. Its last
  // vector is padded with zeros.
  void fill(Index first_row, Index rows, Index first_vector, Index width, const T* source,
            Index row_stride, Index column_stride) {
    for (Index v = 0; v < vectors_for<T>(width); ++v) {
      Vec<T>* target = column(first_vector + v) + first_row * kPanel;
      for (Index k = 0; k < rows; ++k) {
        target[k * kPanel] =
            load_part(source + k * row_stride, v * kLanes<T>, width, column_stride);
      }
    }
  }

  // The same for the full width, from a matrix that is [rows, width], or else [width, rows].
  void fill_rows(Index first_row, Index rows, Index width, const T* source) {
    fill(first_row, rows, 0, width, source, width, 1);
  }
  void fill_transposed(Index first_row, Index rows, Index width, const T* source) {
    fill(first_row, rows, 0, width, source, 1, rows);
  }

  // Row k of this column of vectors is at index k * kPanel.
  Vec<T>* column(Index vector) const {
    return static_cast<Vec<T>*>(scratch_.data) + vector / kPanel * kPanel * depth + vector % kPanel;
  }

  const Index depth, vectors;

 private:
  Scratch scratch_;
};

// out = start + in * weights. `start` may be `out` itself, or a repeated bias.
template <class T>
struct Product {
  Rows<T> out, start, in;
  const Packed<T>& weights;
};

// Every sum runs over k in order, so a row's bits do not depend on the tile that it falls in.
template <class T, bool kTransposed, int R, int V>
void multiply_tile(const Product<T>& p, Index row, Index vector) {
  const Index depth = p.weights.depth, column = vector * kLanes<T>;
  const Vec<T>* weights = p.weights.column(vector);
  const Rows<T> in{kTransposed ? p.in.data + row : p.in[row], p.in.stride};
  const Rows<T> out{p.out[row] + column, p.out.stride};

  Vec<T> sums[R][V];
  FASTCL_UNROLL
  for (int r = 0; r < R; ++r) {
    FASTCL_UNROLL
    for (int v = 0; v < V; ++v) sums[r][v] = load(p.start[row + r] + column + v * kLanes<T>);
  }
  for (Index k = 0; k < depth; ++k) {
    FASTCL_UNROLL
    for (int v = 0; v < V; ++v) {
      const Vec<T> weight = weights[(v / kPanel * depth + k) * kPanel + v % kPanel];
      FASTCL_UNROLL
      for (int r = 0; r < R; ++r) sums[r][v] += (kTransposed ? in[k][r] : in[r][k]) * weight;
    }
  }
  FASTCL_UNROLL
  for (int r = 0; r < R; ++r) {
    FASTCL_UNROLL
    for (int v = 0; v < V; ++v) store(out[r] + v * kLanes<T>, sums[r][v]);
  }
}

// Runs the tile of `rows` <= R by `vectors` <= V.
template <class T, bool kTransposed, int R, int V>
FASTCL_INLINE void multiply_edge(const Product<T>& p, Index row, Index rows, Index vector,
                                 Index vectors) {
  if constexpr (R > 1) {
    if (rows < R) return multiply_edge<T, kTransposed, R - 1, V>(p, row, rows, vector, vectors);
  }
  if constexpr (V > 1) {
    if (vectors < V) return multiply_edge<T, kTransposed, R, V - 1>(p, row, rows, vector, vectors);
  }
  multiply_tile<T, kTransposed, R, V>(p, row, vector);
}

// With kTransposed, `in` is [depth, rows].
template <class T, bool kTransposed = false>
void multiply(const Product<T>& p, Index rows) {
  const Index vectors = p.weights.vectors;
  if (!kTransposed && rows == 1) {
    // One panel of one row has too few independent sums to hide the latency of a multiply-add.
    constexpr int kWide = 3 * kPanel;
    for (Index v = 0; v < vectors; v += kWide)
      multiply_edge<T, false, 1, kWide>(p, 0, 1, v, vectors - v);
    return;
  }
  for (Index v = 0; v < vectors; v += kPanel) {
    for (Index r = 0; r < rows;) {
      // For the same reason, the last tile is never left with a single row.
      const Index left = rows - r;
      const Index height = left == kTileRows + 1 ? ceil_div(left, 2) : smaller(left, kTileRows);
      multiply_edge<T, kTransposed, kTileRows, kPanel>(p, r, height, v, vectors - v);
      r += height;
    }
  }
}

// An [inputs + 1, blocks * width] parameter, with each block of columns padded to whole vectors.
// It is copied on every call, which costs about one step: a cached copy could go stale unseen.
template <class T>
struct Affine {
  Affine(const T* source, Index inputs, Index blocks, Index width)
      : padded(padded_width<T>(width)), weights(inputs, blocks * padded), bias(1, blocks * padded) {
    for (Index block = 0; block < blocks; ++block) {
      const T* columns = source + block * width;
      weights.fill(0, inputs, block * vectors_for<T>(width), width, columns, blocks * width, 1);
      std::memcpy(bias[0] + block * padded, columns + inputs * blocks * width, width * sizeof(T));
    }
  }

  void apply(Rows<T> out, Rows<T> in, Index rows) const {
    multiply<T>({out, bias.repeated(), in, weights}, rows);
  }

  const Index padded;
  Packed<T> weights;
  const RowBuffer<T> bias;
};

}  // namespace
}  // namespace fastcl::cpu
