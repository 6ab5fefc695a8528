// Shares out a batch among the blocks of a kernel that is built on `Product`.
#pragma once

#include "cuda/launch.cuh"

namespace fastcl::cuda {

// Sums and weights in float64 take twice the registers.
template <class T>
constexpr int kRecurrentThreads = sizeof(T) == 4 ? 512 : 256;

constexpr int kManyRows = 4;  // A block has one row or this many.

struct Plan {
  Grid grid(Index batch, Index repeats) const {
    if (rows == 0) throw std::runtime_error("no CUDA kernel serves these sizes");
    return {ceil_div(batch, rows) * repeats, threads, shared_bytes};
  }

  int rows;
  Index threads, shared_bytes;
};

// The products can use `product_threads`, and the widest state has `width` units.
// `bytes(rows, threads)` is the shared memory. The plan has 0 rows if none fits.
template <class T, class Bytes>
Plan plan_blocks(const Limits& limits, Index batch, Index repeats, Index product_threads,
                 Index width, const Bytes& bytes) {
  // The same for any number of rows, so that a row's sums do not depend on its batch.
  const Index wanted = round_up(larger(product_threads, kManyRows * width), kWarp);
  const Index threads =
      smaller(wanted, smaller(kRecurrentThreads<T>, limits.threads / kWarp * kWarp));
  // Lone rows finish soonest while processors are spare.
  const bool shares = batch > 1 && batch * repeats > limits.processors;
  for (const int rows : {shares ? kManyRows : 1, 1}) {
    const Index needed = bytes(rows, threads);
    if (needed <= limits.shared_bytes) return {rows, threads, needed};
  }
  return {};
}

}  // namespace fastcl::cuda
