// A few rows times a packed matrix: the product inside every recurrent step.
//
// W is the type of the factors. It is T, the type of the sums, or a `Pair` with sums in float.
#pragma once

#include "cpu/bfloat16.h"
#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

// A register tile is kTileRows x kPanel vectors of sums. With its operands it fills the 32
// registers of AVX-512 and NEON, or the 16 of AVX2; SSE also needs room for its products.
constexpr int kPanel = kVectorBytes == 32 ? 2 : 4;
constexpr int kTileRows = kRegisters == 32 || kVectorBytes == 32 ? 6 : 2;
constexpr Index kBlockDepth = kVectorBytes == 32 ? 256 : 128;

template <class T>
constexpr Index kPanelWidth = kPanel * kLanes<T>;

// The vectors of a tile with so few rows. One panel of them would have too few independent sums to
// hide the latency of a multiply-add.
constexpr int tile_vectors(int rows) {
  const int sums = rows == 1 || kTileRows * kPanel > 12 ? 12 : kTileRows * kPanel;
  const int panels = sums / rows / kPanel;
  return (panels > 1 ? panels : 1) * kPanel;
}

template <class T>
FASTCL_INLINE Vec<T> multiply_add(Vec<T> sum, T factor, Vec<T> weight) {
  return sum + factor * weight;
}

template <int R, int V, class Sum, class T>
FASTCL_INLINE void load_tile(Sum (&sums)[R][V], Rows<const T> source) {
  FASTCL_UNROLL
  for (int r = 0; r < R; ++r) {
    FASTCL_UNROLL
    for (int v = 0; v < V; ++v) sums[r][v] = load(source[r] + v * kLanes<T>);
  }
}

template <int R, int V, class Sum, class T>
FASTCL_INLINE void store_tile(Rows<T> target, const Sum (&sums)[R][V]) {
  FASTCL_UNROLL
  for (int r = 0; r < R; ++r) {
    FASTCL_UNROLL
    for (int v = 0; v < V; ++v) store(target[r] + v * kLanes<T>, sums[r][v]);
  }
}

// Cuts rows into tiles of like height, which leaves none with too few sums.
class RowTiles {
 public:
  explicit RowTiles(Index rows)
      : count(ceil_div(rows, kTileRows)), least_(rows / count), taller_(rows % count) {}

  Index height(Index tile) const { return least_ + (tile < taller_); }

  const Index count;

 private:
  const Index least_, taller_;
};

// sums[r][v] += factor(r) * weight(v). One side stays in registers while the other passes by.
template <int R, int V, class Sum, class Factor, class Weight>
FASTCL_INLINE void add_outer_product(Sum (&sums)[R][V], const Factor& factor,
                                     const Weight& weight) {
  if constexpr (R + R * V >= kRegisters) {  // The factors do not fit beside the sums.
    decltype(weight(0)) weights[V];
    FASTCL_UNROLL
    for (int v = 0; v < V; ++v) weights[v] = weight(v);
    FASTCL_UNROLL
    for (int r = 0; r < R; ++r) {
      const auto value = factor(r);
      FASTCL_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] = multiply_add(sums[r][v], value, weights[v]);
    }
  } else {
    FASTCL_UNROLL
    for (int v = 0; v < V; ++v) {
      const auto value = weight(v);
      FASTCL_UNROLL
      for (int r = 0; r < R; ++r) sums[r][v] = multiply_add(sums[r][v], factor(r), value);
    }
  }
}

// A [depth, width] matrix, as panels of kPanel vectors that are each read front to back.
template <class W>
struct Panels {
  // The vector at this row and column.
  W* at(Index k, Index column) const {
    const Index within = column % kPanelWidth<W>;
    return data + (column - within) * depth + k * kPanelWidth<W> + within;
  }

  W* data;
  Index depth;
};

// Panels that own their memory.
template <class W>
struct Packed : private Scratch, Panels<W> {
  Packed(Index depth, Index width)
      : Scratch(ceil_div(width, kPanelWidth<W>) * kPanelWidth<W> * depth * sizeof(W)),
        Panels<W>{static_cast<W*>(Scratch::data), depth} {}
};

// out = start + in * weights. `start` may be `out` itself, or a repeated bias.
template <class T, class W = T>
struct Product {
  Rows<T> out;
  Rows<const T> start;
  Rows<const W> in;
  Panels<W> weights;
};

// The part of a product that one register tile covers.
struct Tile {
  Index row, column, first_k, end_k;
  const char* ahead;  // It fetches one cache line from here for each k, to serve a later tile.
};

// Every sum runs over k in order, so a row's bits do not depend on the tile that it falls in.
// Inlined into a larger function, its sums would spill from the registers.
template <bool kTransposed, int R, int V, class T, class W>
__attribute__((noinline)) void multiply_tile(const Product<T, W>& p, const Tile& tile) {
  const Index row = tile.row, column = tile.column, panel = p.weights.depth * kPanelWidth<W>;
  const W* weights = p.weights.data + column * p.weights.depth;
  const Rows<const W> in = kTransposed ? p.in.from_column(row) : p.in.from_row(row);
  const Rows<T> out = p.out.from_row(row).from_column(column);
  const Rows<const T> start = tile.first_k ? out : p.start.from_row(row).from_column(column);
  const char* ahead = tile.ahead;

  Vec<T> sums[R][V];
  load_tile(sums, start);
  for (int r = 0; kTransposed && r < R; ++r) prefetch(start[R + r], V * kLanes<T>);
#pragma GCC unroll 2
  for (Index k = tile.first_k, end = tile.end_k; k < end; ++k, ahead += 64) {
    // The hardware keeps up by itself where a panel is one cache line wide.
    if (kPanel > 2 && R > kTileRows / 2) __builtin_prefetch(ahead, 0, 2);
    add_outer_product(
        sums, [&](int r) { return kTransposed ? in[k][r] : in[r][k]; },
        [&](int v) {
          return load(weights + v / kPanel * panel + (k * kPanel + v % kPanel) * kLanes<W>);
        });
  }
  store_tile(out, sums);
}

// Runs the tile of R rows by `vectors` <= V.
template <bool kTransposed, int R, int V, class T, class W>
FASTCL_INLINE void multiply_narrow(const Product<T, W>& p, const Tile& tile, Index vectors) {
  if constexpr (V > 1) {
    if (vectors < V) return multiply_narrow<kTransposed, R, V - 1>(p, tile, vectors);
  }
  multiply_tile<kTransposed, R, V>(p, tile);
}

// Runs the tile of `rows` <= R by at most one panel.
template <bool kTransposed, int R = kTileRows, class T, class W>
FASTCL_INLINE void multiply_short(const Product<T, W>& p, const Tile& tile, Index rows,
                                  Index vectors) {
  if constexpr (R > 1) {
    if (rows < R) return multiply_short<kTransposed, R - 1>(p, tile, rows, vectors);
  }
  multiply_narrow<kTransposed, R, kPanel>(p, tile, vectors);
}

// Any number of rows, for the `columns` from the start of a panel. With kTransposed, `in` is
// [depth, rows].
template <bool kTransposed = false, class T, class W>
void multiply_many(const Product<T, W>& p, Index rows, Span columns) {
  // All rows use one block of a panel while it is in the L1 cache, and fetch the next meanwhile.
  const Index depth = p.weights.depth;
  const Index block =
      depth < 2 * kBlockDepth ? depth : ceil_div(depth, ceil_div(depth, kBlockDepth));
  const Index block_bytes = block * kPanel * kVectorBytes;
  const RowTiles tiles(rows);
  for (Index column = columns.first; column < columns.end; column += kPanelWidth<T>) {
    const Index vectors = vectors_for<T>(columns.end - column);
    Index k = 0;
    do {
      const Index end = smaller(k + block, depth);
      const char* next = reinterpret_cast<const char*>(p.weights.at(end, column));
      for (Index tile = 0, row = 0, fetched = 0; tile < tiles.count; ++tile) {
        const Index tile_rows = tiles.height(tile);
        multiply_short<kTransposed>(p, {row, column, k, end, next + fetched}, tile_rows, vectors);
        row += tile_rows;
        fetched = fetched + block * 64 < block_bytes ? fetched + block * 64 : 0;
      }
      k = end;
    } while (k < depth);
  }
}

// At most R rows, which fit one tile and so read each weight once.
template <int R = kTileRows, class T, class W>
void multiply_few(const Product<T, W>& p, Index rows, Span columns, bool is_backwards) {
  if constexpr (R > 1) {
    if (rows < R) return multiply_few<R - 1>(p, rows, columns, is_backwards);
  }
  constexpr int kVectors = tile_vectors(R);
  constexpr Index kWidth = kVectors * kLanes<T>;
  const Index tiles = ceil_div(columns.end - columns.first, kWidth), depth = p.weights.depth;
  for (Index i = 0; i < tiles; ++i) {
    const Index column = columns.first + (is_backwards ? tiles - 1 - i : i) * kWidth;
    const char* ahead = reinterpret_cast<const char*>(p.weights.at(depth, column));
    const Index vectors = vectors_for<T>(columns.end - column);
    multiply_narrow<false, R, kVectors>(p, {0, column, 0, depth, ahead}, vectors);
  }
}

// Weights that outgrow a cache are best read forwards and backwards by turns: a step then starts
// with those that the last one left there. The direction changes no result.
template <class T, class W>
void multiply(const Product<T, W>& p, Index rows, Span columns, bool is_backwards) {
  if (rows <= kTileRows) return multiply_few(p, rows, columns, is_backwards);
  multiply_many(p, rows, columns);
}

}  // namespace
}  // namespace fastcl::cpu
