// Stands in for NVIDIA's header, so that the .cu sources compile as C++20 and run on the CPU.
// Blocks run one after another, or all at once if their launch is cooperative. A launch returns
// when it is done.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Each block has its own, so this turns the array's declaration into that of a function.
#define shared_memory (*shared_memory_of_block())

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned picks) {
  const std::uint64_t bytes = std::uint64_t{b} << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
inline void __nanosleep(unsigned) {}
inline void __trap() { __builtin_trap(); }

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

struct uint3 {
  unsigned x, y, z;
};
extern constinit thread_local uint3 threadIdx, blockIdx, blockDim;

// The arguments say which barrier this is, so that a test can remove it.
void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE());
void __syncwarp();
double __shfl_xor_sync(unsigned mask, double value, int lane_mask);
inline float __shfl_xor_sync(unsigned mask, float value, int lane_mask) {
  return __shfl_xor_sync(mask, double{value}, lane_mask);
}

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDevice,
  cudaErrorNoKernelImageForDevice,
  cudaErrorCooperativeLaunchTooLarge,
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxThreadsPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrCooperativeLaunch,
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct CUstream_st*;

struct cudaFuncAttributes {
  int ptxVersion;
};

enum cudaLaunchAttributeID { cudaLaunchAttributeIgnore, cudaLaunchAttributeCooperative };
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device);

namespace emulator {

// The devices, by index. The first two are small, so that small shapes reach every variant. The
// last is an H100 under a build for Turing.
enum Device {
  kSmall,
  kTiny,
  kTuring,
  kAmpere,
  kHopper,
  kWithoutKernelImage,
  kOldCode,
  kDeviceCount
};

struct Launch {
  std::uintptr_t kernel, stream;
  int device;
  unsigned blocks, threads;
  std::size_t shared_bytes;
  bool is_cooperative;
};

// The launches since the last call.
std::vector<Launch> take_launches();

// While this is set, launches are checked and logged, and run nothing.
void set_dry_run(bool is_dry);

// The __syncthreads on this line of this source file then does nothing.
void remove_barrier(const std::string& file, int line);

// While this is set, every word that a block sends has this lowest bit.
void stick_stamps(std::optional<unsigned> bit);

// Makes `mma` do nothing, and so no longer a barrier that could hide a race.
void skip_products();

cudaError_t read_architecture(int* version);
int resident_blocks_per_processor();
cudaError_t allow_shared_bytes(std::uintptr_t kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, std::uintptr_t kernel,
                   const std::function<void()>& body);

}  // namespace emulator

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared_bytes(reinterpret_cast<std::uintptr_t>(kernel), bytes);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  return emulator::read_architecture(&attributes->ptxVersion);
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel*, int, std::size_t) {
  *blocks = emulator::resident_blocks_per_processor();
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "too many bytes of kernel arguments");
  return emulator::launch(*config, reinterpret_cast<std::uintptr_t>(kernel),
                          [&] { kernel(arguments...); });
}
