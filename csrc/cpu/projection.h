// The GEM projection: one pass for the Gram matrix, the dual solve, one pass for the result.
// A long problem first tries two
// shortcuts: showing that no row is violated, and a rougher Gram matrix.
#pragma once

#include "cpu/projection_passes.h"
#include "cpu/rough_gram.h"
#include "cpu/simd.h"
#include "qp/solver.h"

namespace fastcl::cpu {
namespace {

constexpr Index kLong = 1 << 14;     // columns, from which a shortcut is worth a try
constexpr Index kSampledEvery = 61;  // runs

struct OneThread {
  static constexpr int rank = 0, size = 1;
  void sync() const {}
};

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

  // Whether each row's product with the gradient is positive. It takes one run in `every`.
  bool all_agree(Index every) const {
    const Index rows = p_.tasks + 8;  // The spare ones keep threads off each other's cache lines.
    const RowBuffer<double> dots(parts_ * rows, kDoubleLanes);
    in_parts([&](Index part, Index first, Index end) {
      add_dots(p_, first, end, every, dots.from_row(part * rows));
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
                               [&](Index i, Index j, double sum) { sums[i * n_ + j].add(sum); });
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
