// The projection's Gram matrix from short sums in float32, and the test of whether that will do.
#pragma once

#include <cmath>

#include "cpu/gram_tile.h"

namespace fastcl::cpu {
namespace {

constexpr Index kRoughChunk = 16 * kLanes<float>, kRoughBlock = 12 * kRoughChunk;  // columns
// An entry is rounded at most 16 + 12 times. This is relative to its two rows' lengths.
constexpr double kRoughError = 1.7e-6;

// Adds the two halves of each vector of `sums` to one of `totals`, and clears it.
inline void move_to_float64(double* totals, float* sums, Index vectors) {
  for (Index v = 0; v < vectors; ++v, totals += kDoubleLanes, sums += kLanes<float>) {
    store(totals, load(totals) + (widen(sums) + widen(sums + kDoubleLanes)));
    store(sums, Vec<float>{});
  }
}

// Calls `add(i, j, sum)` for the lower triangle, on each whole block of [first, end). Returns the
// first column that is left.
template <class Add>
Index add_rough_gram(const Projection<float>& p, Index first, Index end, const Add& add) {
  const Index n = p.tasks + 1, bands = ceil_div(n, kGramTile);
  const Index tiles = bands * (bands + 1) / 2;
  const RowBuffer<double> totals(tiles, kGramTile * kGramTile * kDoubleLanes);
  const RowBuffer<float> lanes(tiles, kGramTile * kGramTile * kLanes<float>);
  const Scratch list(bands * kGramTile * sizeof(float*));
  const float** rows = static_cast<const float**>(list.data);
  for (Index k = 0; k < bands * kGramTile; ++k) {
    rows[k] = k < p.tasks ? p.rows + k * p.row_stride : p.grad;
  }
  const FlushDenormals flush;
  for (; first + kRoughBlock <= end; first += kRoughBlock) {
    for (Index chunk = first; chunk < first + kRoughBlock; chunk += kRoughChunk) {
      // Each tile asks for its share of the next chunk, so that memory is read all the while.
      for (Index i = 0, tile = 0, fetched = 0; i < n; i += kGramTile) {
        for (Index j = 0; j <= i; j += kGramTile, ++tile) {
          for (; fetched * tiles < (tile + 1) * n; ++fetched) {
            prefetch_for_later(rows[fetched] + chunk + kRoughChunk, kRoughChunk);
          }
          if (i == j) {
            add_gram_tile<true, kRoughChunk>(rows + i, rows + j, chunk, lanes[tile]);
          } else {
            add_gram_tile<false, kRoughChunk>(rows + i, rows + j, chunk, lanes[tile]);
          }
        }
      }
    }
    move_to_float64(totals[0], lanes[0], tiles * kGramTile * kGramTile);
  }
  flush_tiles(totals, n, add);
  return first;
}

// Whether the rows' least eigenvalue, at unit length, is above `least`: Cholesky then succeeds.
bool is_well_conditioned(const double* gram, Index K, double least) {
  const RowBuffer<double> factor(K, K);
  for (Index i = 0; i < K; ++i) {
    for (Index j = 0; j <= i; ++j) {
      double rest = gram[i * (K + 1) + j] * (i == j ? 1 - least : 1);
      for (Index k = 0; k < j; ++k) rest -= factor[i][k] * factor[j][k];
      if (i == j && !(rest > 0)) return false;
      factor[i][j] = i == j ? std::sqrt(rest) : rest / factor[j][j];
    }
  }
  return true;
}

// Whether the `weights` that came from a rough `gram` keep every promise of the exact ones.
bool can_trust(const Projection<float>& p, const double* gram, const double* weights) {
  const Index K = p.tasks;
  const auto length = [&](Index k) { return std::sqrt(gram[k * (K + 2)]); };
  double least_cosine = 1, given = length(K), added = 0;
  for (Index k = 0; k <= K; ++k) {  // Neither overflow nor underflow has played a part.
    if (!(length(k) < 1e18 && length(k) > 1e-12 * std::sqrt(double(p.parameters)))) return false;
  }
  for (Index k = 0; k < K; ++k) {
    least_cosine = std::fmin(least_cosine, gram[K * (K + 1) + k] / (length(k) * length(K)));
    given += p.margin * length(k);
    added += (weights[k] - p.margin) * length(k);
  }
  if (least_cosine > -kRoughError) return least_cosine > kRoughError;
  // A constraint is then off by at most kRoughError (1 + 4), within the tolerance of 1e-5.
  return added <= 4 * given && is_well_conditioned(gram, K, 0.01);
}

}  // namespace
}  // namespace fastcl::cpu
