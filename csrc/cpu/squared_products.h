// The squares of a linear layer's per-sample gradients, added up. Each gradient exists only as a
// tile in registers; written out, it would cost more than its multiply-adds.
#pragma once

#include "cpu/matmul.h"

namespace fastcl::cpu {
namespace {

constexpr Index kStripRows = 8 * kTileRows;

template <class T>
bool is_zero(const T* values, Index count) {
  for (Index i = 0; i < count; ++i) {
    if (values[i] != 0) return false;
  }
  return true;
}

// `ends` has the position after each sample's last.
template <class T>
__attribute__((noinline)) void add_squared_tile(Rows<T> totals, Rows<T> left, Rows<T> right,
                                                const Index* ends, Index batch) {
  for (Index sample = 0, k = 0; sample < batch; ++sample) {
    Vec<T> sums[kTileRows][kPanel] = {};
    for (const Index end = ends[sample]; k < end; ++k) {
      add_outer_product(
          sums, [&](int r) { return left[k][r]; },
          [&](int v) { return load(right[k] + v * kLanes<T>); });
    }
    FASTCL_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      FASTCL_UNROLL
      for (int v = 0; v < kPanel; ++v) {
        T* total = totals[r] + v * kLanes<T>;
        store(total, load(total) + sums[r][v] * sums[r][v]);
      }
    }
  }
}

template <class T>
void add_squared_products(const SquaredProducts<T>& p, int threads) {
  // Padding has a gradient of zero, and is left out.
  const Scratch indices((p.batch * p.positions + p.batch) * sizeof(Index));
  Index *ends = static_cast<Index*>(indices.data), *kept = ends + p.batch, count = 0;
  for (Index sample = 0, at = 0; sample < p.batch; ends[sample++] = count) {
    for (; at < (sample + 1) * p.positions; ++at) {
      if (is_zero(p.left + at * p.rows, p.rows)) continue;
      if (!is_zero(p.right + at * p.columns, p.columns)) kept[count++] = at;
    }
  }

  constexpr Index kWidth = kPanel * kLanes<T>;
  const Index panels = ceil_div(p.columns, kWidth);
  const RowBuffer<T> right(panels * count, kWidth);
  threads = useful_threads(threads, 1.0 * count * p.rows * p.columns);
  parallel_for(panels, threads, [&](Index panel) {
    const Index first = panel * kWidth, width = smaller(kWidth, p.columns - first);
    for (Index k = 0; k < count; ++k) {
      copy(right[panel * count + k], p.right + kept[k] * p.columns + first, width);
    }
  });

  parallel_for(ceil_div(p.rows, kStripRows), threads, [&](Index strip) {
    const FlushDenormals flush;
    const Index top = strip * kStripRows, height = smaller(kStripRows, p.rows - top);
    const RowBuffer<T> left(count, kStripRows), totals(kStripRows, kWidth);
    for (Index k = 0; k < count; ++k) copy(left[k], p.left + kept[k] * p.rows + top, height);
    for (Index panel = 0; panel < panels; ++panel) {
      const Index first = panel * kWidth, width = smaller(kWidth, p.columns - first);
      const Rows<T> target{p.total + top * p.columns + first, p.columns};
      for (Index r = 0; r < height; ++r) copy(totals[r], target[r], width);
      for (Index r = 0; r < height; r += kTileRows) {
        add_squared_tile(totals.from_row(r), left.from_column(r), right.from_row(panel * count),
                         ends, p.batch);
      }
      for (Index r = 0; r < height; ++r) copy(target[r], totals[r], width);
    }
  });
}

}  // namespace
}  // namespace fastcl::cpu
