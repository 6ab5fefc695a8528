// The GEM projection: one pass for the Gram matrix, the dual solve, one pass for the result.
// Both passes work on chunks of columns, widened to float64.
#pragma once

#include "cpu/simd.h"
#include "qp/exact_sum.h"
#include "qp/solver.h"

namespace fastcl::cpu {
namespace {

using qp::ExactSum;
using Doubles = Vec<double>;
constexpr Index kDoubleLanes = kLanes<double>;
constexpr Index kChunk = 128;          // columns; two dozen widened rows stay in the L1 cache
constexpr Index kChunksPerFlush = 16;  // Plain sums stay this short, to keep their digits.
constexpr int kGramTile = kRegisters == 32 ? 4 : 3;  // Its sums and operands fit the registers.

struct OneThread {
  static constexpr int rank = 0, size = 1;
  void sync() const {}
};

// A row of the memory gradients or, at index K, the gradient itself.
template <class T>
struct Row {
  static constexpr Index kLine = 64 / sizeof(T);

  Row(const Projection<T>& p, Index k)
      : data(k < p.tasks ? p.rows + k * p.row_stride : p.grad),
        stride(k < p.tasks ? p.column_stride : 1),
        size(p.parameters) {}

  // Calls `use(i, values)` for each vector of the chunk at `first`; zeros follow the row's end.
  template <class Use>
  FASTCL_INLINE void read_chunk(Index first, const Use& use) const {
    if (stride == 1 && first + kChunk <= size) {
      const T* source = data + first;
      FASTCL_UNROLL
      for (Index i = 0; i < kChunk; i += kDoubleLanes) {
        if (i % kLine == 0) __builtin_prefetch(source + i + 2 * kChunk, 0, 2);
        use(i, widen(source + i));
      }
      return;
    }
    for (Index i = 0; i < kChunk; i += kDoubleLanes) {
      Doubles values{};
      for (Index lane = 0; lane < smaller(kDoubleLanes, size - first - i); ++lane) {
        values[lane] = data[(first + i + lane) * stride];
      }
      use(i, values);
    }
  }

  static FASTCL_INLINE Doubles widen(const T* source) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) return _mm512_maskz_cvtps_pd(0xFF, _mm256_loadu_ps(source));
#endif
    Doubles values;
    FASTCL_UNROLL
    for (Index lane = 0; lane < kDoubleLanes; ++lane) values[lane] = source[lane];
    return values;
  }

  const T* data;
  Index stride, size;
};

// Adds the products of kGramTile rows with as many others, lane by lane, to `lanes`. A tile on the
// diagonal skips its upper half.
template <bool kIsDiagonal>
void add_gram_tile(Rows<double> left, Rows<double> right, double* lanes) {
  Doubles sums[kGramTile][kGramTile] = {};
  for (Index c = 0; c < kChunk; c += kDoubleLanes) {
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
      double* own = lanes + (a * kGramTile + b) * kDoubleLanes;
      store(own, load(own) + sums[a][b]);
    }
  }
}

// Moves the tiles' sums into the lower triangle of an [n, n] matrix.
void flush_tiles(Rows<double> lanes, Index n, ExactSum* gram) {
  for (Index i = 0; i < n; ++i) {
    const Index first_tile = i / kGramTile * (i / kGramTile + 1) / 2;
    for (Index j = 0; j <= i; ++j) {
      const Index entry = i % kGramTile * kGramTile + j % kGramTile;
      double* own = lanes[first_tile + j / kGramTile] + entry * kDoubleLanes;
      gram[i * n + j].add(sum_lanes<double>(load(own)));
      store(own, Doubles{});
    }
  }
}

// Adds the columns in [first, end) to the lower triangle of a [K + 1, K + 1] matrix.
template <class T>
void add_gram(const Projection<T>& p, Index first, Index end, ExactSum* gram) {
  const Index n = p.tasks + 1, bands = ceil_div(n, kGramTile), tiles = bands * (bands + 1) / 2;
  // The extra cache line keeps the rows of a tile from sharing one cache set.
  const RowBuffer<double> chunk(bands * kGramTile, kChunk + 8);
  const RowBuffer<double> lanes(tiles, kGramTile * kGramTile * kDoubleLanes);

  for (Index done = 1; first < end; first += kChunk, ++done) {
    Index tile = 0;
    for (Index i = 0; i < n; i += kGramTile) {
      for (Index k = i; k < smaller(i + kGramTile, n); ++k) {
        double* target = chunk[k];
        Row<T>(p, k).read_chunk(first, [&](Index c, Doubles values) { store(target + c, values); });
      }
      for (Index j = 0; j <= i; j += kGramTile, ++tile) {
        const auto add_tile = i == j ? add_gram_tile<true> : add_gram_tile<false>;
        add_tile(chunk.from_row(i), chunk.from_row(j), lanes[tile]);
      }
    }
    if (done % kChunksPerFlush == 0 || first + kChunk >= end) flush_tiles(lanes, n, gram);
  }
}

// Writes grad + weights * rows for the columns in [first, end). Inactive rows are not read.
template <class T>
void combine(const Projection<T>& p, const double* weights, Index first, Index end) {
  for (; first < end; first += kChunk) {
    alignas(64) double sums[kChunk];
    Row<T>(p, p.tasks).read_chunk(first, [&](Index c, Doubles grad) { store(sums + c, grad); });
    for (Index k = 0; k < p.tasks; ++k) {
      const double weight = weights[k];
      if (weight == 0) continue;
      Row<T>(p, k).read_chunk(first, [&](Index c, Doubles values) {
        store(sums + c, load(sums + c) + weight * values);
      });
    }
    const Index count = smaller(kChunk, end - first);
    for (Index c = 0; c < count; ++c) p.result[first + c] = static_cast<T>(sums[c]);
  }
}

template <class T>
void project(const Projection<T>& p, int threads) {
  const Index n = p.tasks + 1;
  const Index parts = useful_threads(threads, 1.0 * p.parameters * n * (n + 8) / 2);
  const Index part_size = ceil_div(ceil_div(p.parameters, kChunk), parts) * kChunk;
  const auto part_end = [&](Index part) { return smaller((part + 1) * part_size, p.parameters); };

  // Each part sums its own columns. Parts are added in order, so the bits are repeatable.
  const RowBuffer<double> partial(parts, 2 * n * n + 8), gram(1, n * n), weights(1, n);
  const auto sums_of = [&](Index part) { return reinterpret_cast<ExactSum*>(partial[part]); };
  parallel_for(parts, parts,
               [&](Index part) { add_gram(p, part * part_size, part_end(part), sums_of(part)); });
  for (Index part = 0; part < parts; ++part) {
    for (Index i = 0; i < n * n; ++i) gram[0][i] += sums_of(part)[i].total;
  }

  const Scratch workspace(qp::workspace_bytes(p.tasks));
  qp::Solver<OneThread>(OneThread{}, p.tasks, workspace.data)
      .solve<T>(gram[0], p.margin, p.ridge, weights[0]);

  prefer_huge_pages(p.result, p.parameters * sizeof(T));
  parallel_for(parts, parts,
               [&](Index part) { combine(p, weights[0], part * part_size, part_end(part)); });
}

}  // namespace
}  // namespace fastcl::cpu
