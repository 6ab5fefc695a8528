// The projection's passes over its rows, in float64. Each takes the columns in [first, end).
#pragma once

#include "cpu/gram_tile.h"
#include "cpu/simd.h"
#include "qp/exact_sum.h"

namespace fastcl::cpu {
namespace {

using qp::ExactSum;
constexpr int kRunVectors = 8;  // A run of columns stays in registers while all rows pass by.
constexpr Index kRun = kRunVectors * kDoubleLanes;
constexpr Index kChunk = 128;          // columns; two dozen widened rows stay in the L1 cache
constexpr Index kChunksPerFlush = 16;  // Plain sums stay this short, to keep their digits.

// Reads the rows of the memory gradients and, at index K, the gradient itself.
template <class T>
class RunReader {
 public:
  explicit RunReader(const Projection<T>& p) : p_(p) {}

  // The run of row k that starts at column `first`, until the next call. Zeros follow a row's end.
  FASTCL_INLINE const T* operator()(Index k, Index first) {
    const T* row = k < p_.tasks ? p_.rows + k * p_.row_stride : p_.grad;
    const Index stride = k < p_.tasks ? p_.column_stride : 1;
    if (stride == 1 && first + kRun <= p_.parameters) {
      // The hardware cannot follow so many streams by itself.
      prefetch_for_later(row + first + kAhead, kRun);
      return row + first;
    }
    for (Index i = 0; i < kRun; ++i) {
      spare_[i] = first + i < p_.parameters ? row[(first + i) * stride] : 0;
    }
    return spare_;
  }

 private:
  static constexpr Index kAhead = 512 / sizeof(T);

  const Projection<T> p_;
  T spare_[kRun];
};

// Adds to the lower triangle of a [K + 1, K + 1] matrix.
template <class T>
void add_gram(const Projection<T>& p, Index first, Index end, ExactSum* gram) {
  const Index n = p.tasks + 1, bands = ceil_div(n, kGramTile), tiles = bands * (bands + 1) / 2;
  // The extra cache line keeps the rows of a tile from sharing one cache set.
  const RowBuffer<double> chunk(bands * kGramTile, kChunk + 8);
  const RowBuffer<double> lanes(tiles, kGramTile * kGramTile * kDoubleLanes);
  RunReader<T> read(p);

  for (Index done = 1; first < end; first += kChunk, ++done) {
    Index tile = 0;
    for (Index i = 0; i < n; i += kGramTile) {
      for (Index k = i; k < smaller(i + kGramTile, n); ++k) {
        for (Index column = 0; column < kChunk; column += kRun) {
          const T* run = read(k, first + column);
          double* const target = chunk[k] + column;
          FASTCL_UNROLL
          for (Index c = 0; c < kRun; c += kDoubleLanes) store(target + c, widen(run + c));
        }
      }
      for (Index j = 0; j <= i; j += kGramTile, ++tile) {
        const auto add_tile = i == j ? add_gram_tile<true, kChunk, double, Rows<double>>
                                     : add_gram_tile<false, kChunk, double, Rows<double>>;
        add_tile(chunk.from_row(i), chunk.from_row(j), 0, lanes[tile]);
      }
    }
    if (done % kChunksPerFlush == 0 || first + kChunk >= end) {
      flush_tiles(lanes, n, [&](Index i, Index j, double sum) { gram[i * n + j].add(sum); });
    }
  }
}

template <class T>
FASTCL_INLINE void widen_run(Doubles* target, const T* run) {
  FASTCL_UNROLL
  for (int v = 0; v < kRunVectors; ++v) target[v] = widen(run + v * kDoubleLanes);
}

// Writes grad + weights * rows. Inactive rows are not read.
template <class T>
void combine(const Projection<T>& p, const double* weights, Index first, Index end) {
  RunReader<T> read(p);
  for (; first < end; first += kRun) {
    Doubles sums[kRunVectors];
    widen_run(sums, read(p.tasks, first));
    for (Index k = 0; k < p.tasks; ++k) {
      const double weight = weights[k];
      if (weight == 0) continue;
      const T* run = read(k, first);
      FASTCL_UNROLL
      for (int v = 0; v < kRunVectors; ++v) sums[v] += weight * widen(run + v * kDoubleLanes);
    }

    using Narrowed = typename VectorOf<T, kDoubleLanes * sizeof(T)>::type;
    Narrowed results[kRunVectors];
    FASTCL_UNROLL
    for (int v = 0; v < kRunVectors; ++v) results[v] = __builtin_convertvector(sums[v], Narrowed);
    copy(p.result + first, reinterpret_cast<const T*>(results), smaller(kRun, end - first));
  }
}

// Adds each row's product with the gradient, lane by lane. It takes one run in `every`.
template <class T>
void add_dots(const Projection<T>& p, Index first, Index end, Index every, Rows<double> dots) {
  RunReader<T> read(p);
  for (; first < end; first += every * kRun) {
    Doubles grad[kRunVectors];
    widen_run(grad, read(p.tasks, first));
    for (Index k = 0; k < p.tasks; ++k) {
      const T* run = read(k, first);
      Doubles sums[2] = {};
      FASTCL_UNROLL
      for (int v = 0; v < kRunVectors; ++v) sums[v % 2] += widen(run + v * kDoubleLanes) * grad[v];
      store(dots[k], load(dots[k]) + (sums[0] + sums[1]));
    }
    // If no row is violated, this is the result, and the gradient need not be read again.
    if (every == 1 && p.result != p.grad) {
      copy(p.result + first, p.grad + first, smaller(kRun, end - first));
    }
  }
}

}  // namespace
}  // namespace fastcl::cpu
