#include "cuda/wide/workspace.cuh"

namespace fastcl::cuda {
namespace {

constexpr int kBlocksPerProcessor = 4;

// The workspace's uint4 at `index`. A block's weights have the layout that `Fragments` reads.
template <class T>
__device__ uint4 first_value(const Matrix<T>& matrix, const Layout& layout, int index) {
  const int block = index / layout.block_weights();
  if (block >= layout.blocks) return {};
  const int inputs = (layout.scatters ? layout.gates * layout.units : layout.width) / kFragment;
  const int half = index / kWarp % kHalves<T>;
  const int number = index % layout.block_weights() / kWarp / kHalves<T>;
  return fragment<T>(index % kWarp, half, [&](int output, int input) -> float {
    output += number / inputs * kFragment;
    input += number % inputs * kFragment;
    const int own = layout.scatters ? input : output, column = layout.scatters ? output : input;
    const int unit = block * layout.units + own % layout.units;
    const int row = own / layout.units * layout.size + unit;
    if (unit >= layout.size || column >= layout.size) return 0;
    if (unit == column && unit >= matrix.first_linear) return 0;
    return widened(matrix.data[row * matrix.row_stride + column * matrix.column_stride]);
  });
}

template <class T>
__global__ void __launch_bounds__(kWideThreads)
    prepare_kernel(Matrix<T> matrix, Layout layout, uint4* workspace, int total, int stride) {
#if FASTCL_WIDE_CODE
#pragma unroll 1
  for (int index = blockIdx.x * kWideThreads + threadIdx.x; index < total; index += stride) {
    workspace[index] = first_value(matrix, layout, index);
  }
#endif
}

}  // namespace

template <class T>
void prepare_workspace(Matrix<T> matrix, Layout layout, int groups, uint4* workspace,
                       const Limits& limits, Target target) {
  const int total = layout.workspace_size(groups);
  const int blocks =
      smaller(ceil_div(total, kWideThreads), kBlocksPerProcessor * limits.processors);
  launch(prepare_kernel<T>, {blocks, kWideThreads, 0}, limits, target, matrix, layout, workspace,
         total, blocks * kWideThreads);
}

template void prepare_workspace(Matrix<float>, Layout, int, uint4*, const Limits&, Target);
template void prepare_workspace(Matrix<Float16>, Layout, int, uint4*, const Limits&, Target);
template void prepare_workspace(Matrix<BFloat16>, Layout, int, uint4*, const Limits&, Target);

}  // namespace fastcl::cuda
