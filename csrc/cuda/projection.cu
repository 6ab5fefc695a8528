// The GEM projection in three launches: partial Gram matrices, their sum and the dual solve, and
// the result. All sums are in float64 and in a fixed order, and the host reads nothing.
#include "cuda/launch.cuh"
#include "qp/exact_sum.h"
#include "qp/solver.h"

namespace fastcl::cuda {
namespace {

// Gram pass. A block stages a chunk of all K + 1 rows in shared memory. Each warp multiplies one
// kTile x kTile tile of the lower triangle, and its lanes split the chunk's columns. Where tiles
// are few, several warps take the same tile, and split the columns too.
constexpr int kTile = 5;
constexpr int kGramWarps = 10;  // enough tiles for K = 19; more tiles take more blocks
constexpr int kLoads = 16;      // values that a thread holds for the next chunk
constexpr int kPlainThreads = 256;

// A warp stores a run of width / kLoads values to each of several rows at once. Padding each row by
// one run puts those runs in different banks, of which there are 16 for doubles.
__host__ __device__ constexpr int padded(int width) { return width + width / kLoads % 16; }

struct GramShape {
  GramShape(const Limits& limits, Index tasks, Index parameters)
      : n(tasks + 1), warps(smaller(kGramWarps, limits.threads / kWarp)) {
    const Index side = ceil_div(n, kTile);
    tiles = side * (side + 1) / 2;
    tile_groups = ceil_div(tiles, warps);
    splits = larger(1, warps / tiles);
    while (fits(limits, 2 * width)) width *= 2;
    parts = smaller(ceil_div(parameters, width), ceil_div(limits.processors, tile_groups));
  }

  // Whether a chunk of this width suits the threads and the shared memory.
  bool fits(const Limits& limits, int columns) const {
    return n * columns <= kLoads * warps * kWarp && shared_bytes(columns) <= limits.shared_bytes;
  }

  // In the end, the chunk makes way for each warp's sums.
  Index shared_bytes(int columns) const {
    return larger(round_up(n, kTile) * padded(columns), warps * kTile * kTile) * sizeof(double);
  }

  Index n, warps, tiles, tile_groups;
  Index splits;  // warps that share a tile
  Index parts;   // blocks that share the columns; one fills most of a processor's registers
  int width = kWarp;
};

// The scratch that torch allocated.
struct Workspace {
  Workspace(void* base, const GramShape& shape) {
    const Index n = shape.n;
    const auto take = [&](Index doubles) {
      bytes += doubles * sizeof(double);
      return base ? reinterpret_cast<double*>(static_cast<char*>(base) + bytes) - doubles : nullptr;
    };
    partial = take(shape.parts * n * n);
    gram = take(n * n);
    weights = take(n);
    active = reinterpret_cast<Index*>(take(n));
    solver = take(ceil_div(qp::workspace_bytes(n - 1), sizeof(double)));
  }

  double *partial, *gram, *weights, *solver;
  Index* active;  // how many rows have a weight, then which
  Index bytes = 0;
};

template <class T>
__global__ void __launch_bounds__(kGramWarps* kWarp, 1)
    gram_kernel(Projection<T> p, GramShape shape, Workspace workspace) {
  double* chunk = reinterpret_cast<double*>(shared_memory);
  const int n = shape.n, width = shape.width, pitch = padded(width);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  // Blocks on the same columns are neighbours, so that they meet in the L2 cache.
  const Index part = blockIdx.x / shape.tile_groups;
  const int splits = shape.splits, split = warp % splits;
  const int tile = blockIdx.x % shape.tile_groups * shape.warps + warp / splits;
  const bool has_tile = tile < shape.tiles;
  int down = 0, across = tile;
  while (across > down) across -= ++down;

  // Rows that only fill the last tile are zero throughout.
  for (int i = n * pitch + threadIdx.x; i < round_up(n, kTile) * pitch; i += blockDim.x) {
    chunk[i] = 0;
  }

  // For staging, `spacing` neighbouring threads share a row, and each takes kLoads columns of it.
  const int spacing = width / kLoads, row = threadIdx.x / spacing, offset = threadIdx.x % spacing;
  const T* source = row < p.tasks ? p.rows + row * p.row_stride : p.grad;
  const Index stride = row < p.tasks ? p.column_stride : 1;
  T next[kLoads];
  const auto fetch = [&](Index first) {
    const int left = row < n ? larger(0, smaller(p.parameters - first - offset, width)) : 0;
    Index at = (first + offset) * stride;
#pragma unroll
    for (int j = 0; j < kLoads; ++j, at += spacing * stride) {
      next[j] = j * spacing < left ? source[at] : 0;
    }
  };

  double sums[kTile][kTile] = {};
  const double* left = chunk + (has_tile ? down * kTile * pitch : 0);
  const double* right = chunk + (has_tile ? across * kTile * pitch : 0);
  fetch(part * width);
  for (Index first = part * width; first < p.parameters; first += shape.parts * width) {
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      if (row < n) chunk[row * pitch + offset + j * spacing] = next[j];
    }
    __syncthreads();
    fetch(first + shape.parts * width);  // These loads are in flight during the products.
#pragma unroll 1
    for (int column = split * kWarp + lane; has_tile && column < width; column += splits * kWarp) {
      double values[kTile];
#pragma unroll
      for (int b = 0; b < kTile; ++b) values[b] = right[b * pitch + column];
#pragma unroll
      for (int a = 0; a < kTile; ++a) {
        const double value = down == across ? values[a] : left[a * pitch + column];
#pragma unroll
        for (int b = 0; b < kTile; ++b) sums[a][b] += value * values[b];
      }
    }
    __syncthreads();
  }

  // Add up the lanes. Whole warps agree on every condition around the shuffles.
  const auto is_wanted = [&](int i, int j) { return has_tile && i < n && j <= i; };
  double* warp_sums = chunk + warp * kTile * kTile;
#pragma unroll
  for (int a = 0; a < kTile; ++a) {
#pragma unroll
    for (int b = 0; b < kTile; ++b) {
      if (!is_wanted(down * kTile + a, across * kTile + b)) continue;
      double sum = sums[a][b];
      for (int mask = kWarp / 2; mask > 0; mask /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, mask);
      if (lane == 0) warp_sums[a * kTile + b] = sum;
    }
  }
  __syncthreads();

  // Add up the warps that share a tile, with one lane for each of its entries.
  const int i = down * kTile + lane / kTile, j = across * kTile + lane % kTile;
  if (split > 0 || lane >= kTile * kTile || !is_wanted(i, j)) return;
  double sum = 0;
  for (int other = 0; other < splits; ++other) sum += warp_sums[other * kTile * kTile + lane];
  workspace.partial[(part * n + i) * n + j] = sum;
}

struct OneWarp {
  static constexpr int size = kWarp;
  __device__ void sync() const { __syncwarp(); }
  int rank;
};

// One block adds up the partial matrices, and its first warp solves the dual.
template <class T>
__global__ void __launch_bounds__(kPlainThreads, 1)
    solve_kernel(Projection<T> p, GramShape shape, Workspace workspace, bool in_shared_memory) {
  const int n = shape.n;
  for (int entry = threadIdx.x; entry < n * n; entry += blockDim.x) {
    if (entry % n > entry / n) continue;
    qp::ExactSum sum{};
#pragma unroll 8
    for (Index part = 0; part < shape.parts; ++part)
      sum.add(workspace.partial[part * n * n + entry]);
    (p.gram ? p.gram : workspace.gram)[entry] = sum.total;
  }
  __syncthreads();
  if (p.gram || threadIdx.x >= kWarp) return;

  void* scratch = in_shared_memory ? static_cast<void*>(shared_memory) : workspace.solver;
  qp::Solver<OneWarp> solver(OneWarp{static_cast<int>(threadIdx.x)}, p.tasks, scratch);
  solver.solve<T>(workspace.gram, p.margin, p.ridge, workspace.weights);

  // Lists the rows in use, so that the last pass reads no others and has no branch.
  if (threadIdx.x > 0) return;
  Index count = 0;
  for (Index k = 0; k < p.tasks; ++k) {
    if (workspace.weights[k] == 0) continue;
    workspace.weights[count] = workspace.weights[k];
    workspace.active[++count] = k;
  }
  workspace.active[0] = count;
}

// A thread takes kColumns columns at once, which keeps enough loads in flight to fill the bus.
constexpr int kColumns = 4;

template <class T>
__global__ void __launch_bounds__(kPlainThreads)
    combine_kernel(Projection<T> p, Workspace workspace) {
  const Index first = Index(blockIdx.x) * kColumns * blockDim.x + threadIdx.x;
  Index columns[kColumns];
  double sums[kColumns];
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    columns[j] = smaller(first + j * blockDim.x, p.parameters - 1);
    // The result may be the gradient itself, so a thread reads only the columns that it writes.
    sums[j] = first + j * blockDim.x < p.parameters ? p.grad[columns[j]] : 0;
  }
  const int count = workspace.active[0];
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const T* row = p.rows + workspace.active[i + 1] * p.row_stride;
    const double weight = workspace.weights[i];
#pragma unroll
    for (int j = 0; j < kColumns; ++j) sums[j] += weight * row[columns[j] * p.column_stride];
  }
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    if (first + j * blockDim.x < p.parameters) p.result[columns[j]] = static_cast<T>(sums[j]);
  }
}

}  // namespace

Choice choose_project(int device, Index tasks) {
  const Limits limits(device);
  return {GramShape(limits, tasks, 1).fits(limits, kWarp) ? Kernel::kShared : Kernel::kNone};
}

Index project_workspace_bytes(int device, Index tasks, Index parameters) {
  return Workspace(nullptr, GramShape(Limits(device), tasks, parameters)).bytes;
}

template <class T>
void run(const Projection<T>& p, Target target) {
  if (p.parameters == 0) return;
  const Limits limits(target.device);
  const GramShape shape(limits, p.tasks, p.parameters);
  const Workspace workspace(p.workspace, shape);
  const Index threads = smaller(kPlainThreads, limits.threads);
  const Index solver_bytes = qp::workspace_bytes(p.tasks);
  const bool solver_fits = solver_bytes <= limits.shared_bytes;

  launch(gram_kernel<T>,
         {shape.parts * shape.tile_groups, shape.warps * kWarp, shape.shared_bytes(shape.width)},
         limits, target, p, shape, workspace);
  launch(solve_kernel<T>, {1, threads, solver_fits ? solver_bytes : 0}, limits, target, p, shape,
         workspace, solver_fits);
  if (p.gram) return;
  launch(combine_kernel<T>, {ceil_div(p.parameters, kColumns * threads), threads, 0}, limits,
         target, p, workspace);
}

template void run(const Projection<float>&, Target);
template void run(const Projection<double>&, Target);

}  // namespace fastcl::cuda
