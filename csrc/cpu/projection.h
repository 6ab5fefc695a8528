// The GEM projection: one pass for the Gram matrix, the dual solve, one pass for the result.
// Both passes work on chunks of columns, widened to float64. A long problem first tries two
// shortcuts: showing that no row is violated, and a rougher Gram matrix.
#pragma once

#include "cpu/gram_tile.h"
#include "cpu/rough_gram.h"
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
constexpr Index kLong = 1 << 14;       // columns, from which a shortcut is worth a try
constexpr Index kSampledEvery = 61;    // chunks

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
        const auto add_tile = i == j ? add_gram_tile<true, kChunk, 0, double, Rows<double>>
                                     : add_gram_tile<false, kChunk, 0, double, Rows<double>>;
        add_tile(chunk.from_row(i), chunk.from_row(j), 0, lanes[tile]);
      }
    }
    if (done % kChunksPerFlush == 0 || first + kChunk >= end) {
      flush_tiles<double>(lanes, n,
                          [&](Index i, Index j, double sum) { gram[i * n + j].add(sum); });
    }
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

// Adds each row's product with the gradient, lane by lane, over every `step`th chunk.
template <class T>
void add_dots(const Projection<T>& p, Index first, Index end, Index step, Rows<double> dots) {
  for (; first < end; first += step * kChunk) {
    alignas(64) double grad[kChunk];
    Row<T>(p, p.tasks).read_chunk(first, [&](Index c, Doubles values) { store(grad + c, values); });
    for (Index k = 0; k < p.tasks; ++k) {
      Doubles sums[2] = {};
      Row<T>(p, k).read_chunk(first, [&](Index c, Doubles values) {
        sums[c / kDoubleLanes % 2] += values * load(grad + c);
      });
      store(dots[k], load(dots[k]) + (sums[0] + sums[1]));
    }
    if (step == 1) copy(p.result + first, p.grad + first, smaller(kChunk, end - first));
  }
}

// Each part takes its own columns. Parts are added in order, so the bits are repeatable.
template <class T>
class Projector {
 public:
  Projector(const Projection<T>& p, int threads)
      : p_(p),
        n_(p.tasks + 1),
        parts_(useful_threads(threads, 1.0 * p.parameters * n_ * (n_ + 8) / 2)),
        gram_(1, n_ * n_),
        weights_(1, n_) {}

  void run() const {
    if (p_.gram) return write_gram<false>(p_.gram);
    prefer_huge_pages(p_.result, p_.parameters * sizeof(T));
    if constexpr (sizeof(T) == 4) {
      if (p_.parameters >= kLong && p_.tasks > 0 && p_.column_stride == 1) {
        // A sample of the columns tells whether trying them all is likely to pay.
        if (all_agree(kSampledEvery) && all_agree(1)) return;
        solve<true>();
        if (can_trust(p_, gram_[0], weights_[0])) return write_result();
      }
    }
    solve<false>();
    write_result();
  }

 private:
  template <class Work>
  void in_parts(const Work& work) const {
    const Index size = ceil_div(ceil_div(p_.parameters, kChunk), parts_) * kChunk;
    parallel_for(parts_, parts_, [&](Index part) {
      work(part, part * size, smaller((part + 1) * size, p_.parameters));
    });
  }

  // Whether each row's product with the gradient is positive. With a step of 1, it also copies the
  // gradient to the result.
  bool all_agree(Index step) const {
    const Index rows = p_.tasks + 8;  // The spare ones keep threads off each other's cache lines.
    const RowBuffer<double> dots(parts_ * rows, kDoubleLanes);
    in_parts([&](Index part, Index first, Index end) {
      add_dots(p_, first, end, step, dots.from_row(part * rows));
    });
    for (Index k = 0; k < p_.tasks; ++k) {
      double dot = 0;
      for (Index part = 0; part < parts_; ++part)
        dot += sum_lanes<double>(load(dots[part * rows + k]));
      if (!(dot > 0 && dot < INFINITY)) return false;
    }
    return true;
  }

  template <bool kIsRough>
  void write_gram(double* gram) const {
    const RowBuffer<double> partial(parts_, 2 * n_ * n_ + 8);
    const auto sums_of = [&](Index part) { return reinterpret_cast<ExactSum*>(partial[part]); };
    in_parts([&](Index part, Index first, Index end) {
      ExactSum* sums = sums_of(part);
      if constexpr (kIsRough) {
        first = add_rough_gram(p_, first, end,
                               [&](Index i, Index j, float sum) { sums[i * n_ + j].total += sum; });
      }
      add_gram(p_, first, end, sums);
    });
    for (Index i = 0; i < n_ * n_; ++i) {
      gram[i] = 0;
      for (Index part = 0; part < parts_; ++part) gram[i] += sums_of(part)[i].total;
    }
  }

  template <bool kIsRough>
  void solve() const {
    write_gram<kIsRough>(gram_[0]);
    const Scratch workspace(qp::workspace_bytes(p_.tasks));
    qp::Solver<OneThread>(OneThread{}, p_.tasks, workspace.data)
        .solve<T>(gram_[0], p_.margin, p_.ridge, weights_[0]);
  }

  void write_result() const {
    in_parts([&](Index, Index first, Index end) { combine(p_, weights_[0], first, end); });
  }

  const Projection<T>& p_;
  Index n_, parts_;
  RowBuffer<double> gram_, weights_;
};

template <class T>
void project(const Projection<T>& p, int threads) {
  Projector<T>(p, threads).run();
}

}  // namespace
}  // namespace fastcl::cpu
