// Sizes a wide launch to the GPU.
#pragma once

#include "cuda/table.h"
#include "cuda/wide/kernels.cuh"
#include "cuda/wide/workspace.cuh"

namespace fastcl::cuda {

constexpr int kOldestWideArchitecture = 80;

template <class Problem>
struct WidePlan {
  void (*kernel)(Problem, Groups);
  Layout layout;
};

template <class Problem>
WidePlan<Problem> plan_wide(Tiles<>, const Limits&, Index, Index) {
  return {};
}

// For the first tile of at least `width`. The plan has no groups if none can be resident.
template <class Problem, class Tile, class... Wider>
WidePlan<Problem> plan_wide(Tiles<Tile, Wider...>, const Limits& limits, Index size, Index width) {
  if (width > Tile::kWidth) return plan_wide<Problem>(Tiles<Wider...>{}, limits, size, width);
  using S = Shape<Problem, Tile>;
  using P = typename S::Pass;
  WidePlan<Problem> plan{nullptr,
                         {static_cast<int>(size), S::kWidth, S::kUnits, P::kGates,
                          kHalves<typename P::Value>, P::kScatters, 0}};
  Layout& layout = plan.layout;
  if constexpr (P::kScatters) {
    plan.kernel = scatter_kernel<Problem, Tile>;
    layout.shared_bytes = sizeof(Scatter<S>);
  } else {
    plan.kernel = gather_kernel<Problem, Tile>;
    layout.shared_bytes = sizeof(Gather<S>);
  }
  // Only the blocks that own a unit run, but they must fill whole fragments of the operand.
  layout.blocks = ceil_div(round_up(size, kFragment), S::kUnits);
  layout.most_groups = resident_blocks(plan.kernel, kWideThreads, layout.shared_bytes,
                                       kOldestWideArchitecture, limits) /
                       layout.blocks;
  return plan;
}

template <class Problem>
Choice Wide<Problem>::choose(const Limits& limits, Index size, Index width) {
  const Layout layout =
      plan_wide<Problem>(typename Pass<Problem>::Tiles{}, limits, size, width).layout;
  if (layout.most_groups == 0) return {};
  const Index bytes = layout.workspace_size(layout.most_groups) * Index{sizeof(uint4)};
  return {Kernel::kWide, layout.width, bytes, Index{kRows} * layout.most_groups};
}

template <class Problem>
void Wide<Problem>::run(const Problem& p, int width, const Limits& limits, Target target) {
  using P = Pass<Problem>;
  const auto [kernel, layout] =
      plan_wide<Problem>(typename P::Tiles{}, limits, P::state_size(p), width);
  if (layout.most_groups == 0) throw std::runtime_error("no CUDA kernel serves these sizes");
  if (p.batch == 0) return;

  // Fewer rows mean less mail, so spread the batch while there are idle processors.
  const Index spare = larger(1, limits.processors / layout.blocks);
  const int rows = smaller(kRows, ceil_div(p.batch, spare));
  const int count = smaller(layout.most_groups, ceil_div(p.batch, rows));

  auto* const workspace = static_cast<uint4*>(p.workspace);
  prepare_workspace(P::matrix(p), layout, count, workspace, limits, target);
  const Groups groups{workspace,
                      workspace + layout.workspace_size(0),
                      count,
                      layout.blocks,
                      rows,
                      layout.block_weights(),
                      layout.slot_size()};
  launch(kernel, {count * layout.blocks, kWideThreads, layout.shared_bytes, true}, limits, target,
         p, groups);
}

}  // namespace fastcl::cuda
