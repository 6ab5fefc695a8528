// Every call into the CUDA runtime: the device's limits, and a checked launch.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace fastcl::cuda {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

// All kernels carve their shared memory from this one dynamic array.
extern __shared__ __align__(32) unsigned char shared_memory[];

__host__ __device__ constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
__host__ __device__ constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
__host__ __device__ constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
__host__ __device__ constexpr Index larger(Index a, Index b) { return a < b ? b : a; }

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, where it can be cleared.
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status));
}

struct Limits {
  explicit Limits(int device)
      : device(device),
        processors(attribute(cudaDevAttrMultiProcessorCount, device)),
        threads(attribute(cudaDevAttrMaxThreadsPerBlock, device)),
        plain_shared_bytes(attribute(cudaDevAttrMaxSharedMemoryPerBlock, device)),
        shared_bytes(larger(plain_shared_bytes,
                            attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device))) {}

  static int attribute(cudaDeviceAttr name, int device) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device), "read the device's limits");
    return value;
  }

  const int device;
  const Index processors, threads;
  const Index plain_shared_bytes, shared_bytes;  // per block: without opting in, and with
};

struct Grid {
  Index blocks, threads, shared_bytes;
  bool is_cooperative = false;  // Its blocks wait for each other, so all must run at once.
};

// This runtime is linked statically, so torch's own copy has not prepared it on this thread.
inline void select(int device) { check(cudaSetDevice(device), "select the device"); }

// How many blocks of a kernel can run at once. That is 0 if the code that the driver has picked
// was written for an architecture before `oldest`, as in a build for older GPUs than this one.
template <class... Arguments>
Index resident_blocks(void (*kernel)(Arguments...), Index threads, Index shared_bytes, int oldest,
                      const Limits& limits) {
  if (threads > limits.threads || shared_bytes > limits.plain_shared_bytes ||
      !Limits::attribute(cudaDevAttrCooperativeLaunch, limits.device)) {
    return 0;
  }
  select(limits.device);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "look up a kernel");
  if (attributes.ptxVersion < oldest) return 0;
  int each = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, static_cast<int>(threads),
                                                      static_cast<std::size_t>(shared_bytes)),
        "count a kernel's resident blocks");
  return each * limits.processors;
}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), Grid grid, const Limits& limits, Target target,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::runtime_error("the batch is too large for one CUDA grid");
  select(target.device);
  if (grid.shared_bytes > limits.plain_shared_bytes) {
    // Always the maximum: a smaller value could undo another thread's request before its launch.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(limits.shared_bytes)),
          "raise a kernel's shared memory");
  }
  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes);
  config.stream = reinterpret_cast<cudaStream_t>(target.stream);
  config.attrs = &cooperative;
  config.numAttrs = grid.is_cooperative;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace fastcl::cuda
