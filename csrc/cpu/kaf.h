// The kernel activation function, forward and backward. Nothing per point is stored.
#pragma once

#include <cmath>

#include "cpu/activations.h"

namespace fastcl::cpu {
namespace {

constexpr int kKafVectors = kRegisters / 8;  // at once, so that their chains of products overlap
constexpr Index kKafFlush = 256;             // steps, after which plain sums move to float64

// A basis gives, for point i and vector v, `use(i, v, value, slope)`. Both leave out a factor that
// is the same for all inputs: `scale(i)`, and for the slope `slope_scale()` too.

// With u and j the distances of the input and of a point from the middle point, in spacings,
// exp(-(u - j)^2 / 8) = exp(-u^2 / 8) exp(u / 4)^j exp(-j^2 / 8). So two exponentials serve a
// block.
template <class T>
struct Gaussians {
  static constexpr Index kBlock = 21;  // More points would cost digits.

  Index middle(Index first) const { return first + smaller(kBlock, points - first) / 2; }
  double slope_scale() const { return 1 / (4 * spacing); }
  double scale(Index i) const {
    const Index j = i - middle(i / kBlock * kBlock);
    return std::exp(-0.125 * j * j);
  }

  template <class Use>
  FASTCL_INLINE void each(const Vec<T>* x, const Use& use) const {
    const Vec<T> far = splat(T(60));  // Every Gaussian of the block is 0 by then.
    for (Index first = 0; first < points; first += kBlock) {
      const Index centre = middle(first);
      const T place = T(start + centre * spacing), per_spacing = T(1 / spacing);
      Vec<T> u[kKafVectors], ratio[kKafVectors], up[kKafVectors], down[kKafVectors];
      FASTCL_UNROLL
      for (int v = 0; v < kKafVectors; ++v) {
        u[v] = (x[v] - place) * per_spacing;
        u[v] = -far > u[v] ? -far : u[v];
        u[v] = far < u[v] ? far : u[v];
        ratio[v] = exp<T>(u[v] * T(0.25));
        up[v] = down[v] = exp<T>(u[v] * u[v] * T(-0.125));
      }
      for (Index i = centre; i < smaller(first + kBlock, points); ++i) {
        FASTCL_UNROLL
        for (int v = 0; v < kKafVectors; ++v) {
          use(i, v, up[v], (T(i - centre) - u[v]) * up[v]);
          up[v] *= ratio[v];
        }
      }
      FASTCL_UNROLL
      for (int v = 0; v < kKafVectors; ++v) ratio[v] = T(1) / ratio[v];
      for (Index i = centre - 1; i >= first; --i) {
        FASTCL_UNROLL
        for (int v = 0; v < kKafVectors; ++v) {
          down[v] *= ratio[v];
          use(i, v, down[v], (T(i - centre) - u[v]) * down[v]);
        }
      }
    }
  }

  Index points;
  double start, spacing;
};

template <class T>
struct Softpluses {
  double slope_scale() const { return 1; }
  double scale(Index) const { return 1; }

  template <class Use>
  FASTCL_INLINE void each(const Vec<T>* x, const Use& use) const {
    const Vec<T> zero{}, one = splat(T(1));
    for (Index i = 0; i < points; ++i) {
      FASTCL_UNROLL
      for (int v = 0; v < kKafVectors; ++v) {
        const Vec<T> t = x[v] - T(start + i * spacing), e = exp<T>(t < zero ? t : -t);
        use(i, v, (t < zero ? zero : t) + log_one_plus<T>(e), (t < zero ? e : one) / (one + e));
      }
    }
  }

  Index points;
  double start, spacing;
};

// The vectors that share their lanes' units: all of one unit where its runs are long, or else one
// column of vectors across the units.
template <class T>
struct Strip {
  Strip(const Kaf<T>& p, Index index)
      : is_one_unit(p.inner >= kLanes<T>),
        inner(p.inner),
        stride(p.units * p.inner),
        first(index * (is_one_unit ? inner : kLanes<T>)),
        width(is_one_unit ? inner : smaller(kLanes<T>, stride - first)),
        vectors(vectors_for<T>(width)) {}

  Index count() const { return is_one_unit ? stride / inner : vectors_for<T>(stride); }
  Index unit(Index lane) const { return (first + smaller(lane, width - 1)) / inner; }

  bool is_one_unit;
  Index inner, stride, first, width, vectors;
};

// Takes the strip's vectors from `begin` to `end`, counted over all rows.
template <class T, bool kIsBackward, class Basis>
void run_strip(const Kaf<T>& p, const Basis& basis, const double* scales, const Strip<T>& strip,
               Index begin, Index end, Rows<T> weights, Rows<T> sums, double* grad_alpha) {
  Index units[kLanes<T>];
  for (Index lane = 0; lane < kLanes<T>; ++lane) units[lane] = strip.unit(lane);
  for (Index i = 0; i < p.points; ++i) {
    const double scale = scales[i] * (kIsBackward ? basis.slope_scale() : 1);
    for (Index lane = 0; lane < kLanes<T>; ++lane) {
      weights[i][lane] = T(p.alpha[units[lane] * p.points + i] * scale);
    }
  }

  Index row = begin / strip.vectors * strip.stride + strip.first;
  Index column = begin % strip.vectors * kLanes<T>;
  for (Index step = 1; begin < end; begin += kKafVectors, ++step) {
    Index places[kKafVectors], counts[kKafVectors];
    Vec<T> x[kKafVectors], incoming[kKafVectors], totals[kKafVectors] = {}, gain{};
    FASTCL_UNROLL
    for (int v = 0; v < kKafVectors; ++v) {
      counts[v] = begin + v < end ? strip.width - column : 0;
      places[v] = begin + v < end ? row + column : 0;
      x[v] = load_part(p.x + places[v], 0, counts[v]);
      if constexpr (kIsBackward) incoming[v] = load_part(p.incoming + places[v], 0, counts[v]);
      if ((column += kLanes<T>) >= strip.width) column = 0, row += strip.stride;
    }
    basis.each(x, [&](Index i, int v, Vec<T> value, Vec<T> slope) __attribute__((always_inline)) {
      totals[v] += load(weights[i]) * (kIsBackward ? slope : value);
      if constexpr (kIsBackward) {
        gain = (v == 0 ? load(sums[i]) : gain) + incoming[v] * value;
        if (v == kKafVectors - 1) store(sums[i], gain);
      }
    });
    FASTCL_UNROLL
    for (int v = 0; v < kKafVectors; ++v) {
      if constexpr (kIsBackward) totals[v] *= incoming[v];
      store_part(p.result + places[v], 0, counts[v], totals[v]);
    }
    if (kIsBackward && (step % kKafFlush == 0 || begin + kKafVectors >= end)) {
      for (Index i = 0; i < p.points; ++i) {
        for (Index lane = 0; lane < kLanes<T>; ++lane) {
          grad_alpha[units[lane] * p.points + i] += sums[i][lane] * scales[i];
        }
        store(sums[i], Vec<T>{});
      }
    }
  }
}

template <class T, bool kIsBackward, class Basis>
void run_kaf(const Kaf<T>& p, int threads) {
  const Basis basis{p.points, -p.boundary, 2 * p.boundary / (p.points - 1)};
  const RowBuffer<double> scales(1, p.points);
  for (Index i = 0; i < p.points; ++i) scales[0][i] = basis.scale(i);
  const Index strips = Strip<T>(p, 0).count(), each = p.outer * Strip<T>(p, 0).vectors;
  const Index parts = useful_threads(threads, 4.0 * strips * each * kLanes<T> * p.points);
  const RowBuffer<double> partial(parts, kIsBackward ? p.units * p.points : 1);

  parallel_for(parts, parts, [&](Index part) {
    const FlushDenormals flush;
    const RowBuffer<T> weights(p.points, kLanes<T>), sums(p.points, kLanes<T>);
    const Index end = strips * each * (part + 1) / parts;
    for (Index at = strips * each * part / parts; at < end; at += each - at % each) {
      run_strip<T, kIsBackward>(p, basis, scales[0], Strip<T>(p, at / each), at % each,
                                smaller(each, end - at / each * each), weights, sums,
                                partial[part]);
    }
  });
  for (Index i = 0; kIsBackward && i < p.units * p.points; ++i) {
    for (Index part = 1; part < parts; ++part) partial[0][i] += partial[part][i];
    p.grad_alpha[i] = T(partial[0][i]);
  }
}

template <class T>
void kaf(const Kaf<T>& p, int threads) {
  prefer_huge_pages(p.result, p.outer * p.units * p.inner * sizeof(T));
  if (p.incoming) {
    (p.is_gaussian ? run_kaf<T, true, Gaussians<T>> : run_kaf<T, true, Softpluses<T>>)(p, threads);
  } else {
    (p.is_gaussian ? run_kaf<T, false, Gaussians<T>> : run_kaf<T, false, Softpluses<T>>)(p,
                                                                                         threads);
  }
}

}  // namespace
}  // namespace fastcl::cpu
