#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "scheduler.h"

constinit thread_local uint3 threadIdx{}, blockIdx{}, blockDim{};

namespace emulator {
namespace {

constexpr int kKiB = 1024;

struct Gpu {
  int limits[5];  // in the order of cudaDeviceAttr
  int architecture, blocks_per_processor;
};

constexpr Gpu kGpus[kDeviceCount] = {
    {{2, 256, 48 * kKiB, 227 * kKiB, 1}, 80, 8},    {{3, 64, 2 * kKiB, 6 * kKiB, 0}, 80, 1},
    {{40, 1024, 48 * kKiB, 64 * kKiB, 1}, 75, 1},   {{108, 1024, 48 * kKiB, 163 * kKiB, 1}, 80, 1},
    {{132, 1024, 48 * kKiB, 227 * kKiB, 1}, 90, 1}, {{2, 256, 48 * kKiB, 227 * kKiB, 1}, 80, 8},
    {{132, 1024, 48 * kKiB, 227 * kKiB, 1}, 75, 1},
};

std::mutex one_at_a_time;
std::map<std::pair<int, std::uintptr_t>, int> allowed_bytes;  // by device and kernel
std::vector<Launch> launches;
bool is_dry_run = false;
std::string removed_file;
int removed_line = 0;
thread_local int current_device = 0;

std::vector<Block> blocks;  // those that run at once

}  // namespace

Block& own_block() { return blocks[blockIdx.x % blocks.size()]; }

std::vector<Launch> take_launches() {
  const std::lock_guard lock(one_at_a_time);
  return std::exchange(launches, {});
}

void set_dry_run(bool is_dry) { is_dry_run = is_dry; }

void remove_barrier(const std::string& file, int line) {
  removed_file = "/" + file;
  removed_line = line;
}

cudaError_t read_architecture(int* version) {
  *version = kGpus[current_device].architecture;
  return current_device == kWithoutKernelImage ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

int resident_blocks_per_processor() { return kGpus[current_device].blocks_per_processor; }

cudaError_t allow_shared_bytes(std::uintptr_t kernel, int bytes) {
  if (bytes > kGpus[current_device].limits[cudaDevAttrMaxSharedMemoryPerBlockOptin]) {
    return cudaErrorInvalidValue;
  }
  const std::lock_guard lock(one_at_a_time);
  allowed_bytes[{current_device, kernel}] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, std::uintptr_t kernel,
                   const std::function<void()>& body) {
  const std::lock_guard lock(one_at_a_time);
  const int* limits = kGpus[current_device].limits;
  const dim3 grid = config.gridDim, team = config.blockDim;
  const auto allowed = allowed_bytes.find({current_device, kernel});
  const std::size_t shared_limit =
      allowed == allowed_bytes.end() ? limits[cudaDevAttrMaxSharedMemoryPerBlock] : allowed->second;

  if (current_device == kWithoutKernelImage) return cudaErrorNoKernelImageForDevice;
  if (grid.x < 1 || grid.x > INT32_MAX || team.x < 1 ||
      team.x > unsigned(limits[cudaDevAttrMaxThreadsPerBlock])) {
    return cudaErrorInvalidConfiguration;
  }
  if (grid.y != 1 || grid.z != 1 || team.y != 1 || team.z != 1) {
    return cudaErrorInvalidConfiguration;  // Hardware has them; the emulator does not.
  }
  if (config.dynamicSmemBytes > shared_limit) return cudaErrorInvalidValue;
  const bool is_cooperative = config.numAttrs == 1 &&
                              config.attrs->id == cudaLaunchAttributeCooperative &&
                              config.attrs->val.cooperative;
  const unsigned resident =
      limits[cudaDevAttrMultiProcessorCount] * resident_blocks_per_processor();
  if (is_cooperative && grid.x > resident) return cudaErrorCooperativeLaunchTooLarge;

  launches.push_back({kernel, reinterpret_cast<std::uintptr_t>(config.stream), current_device,
                      grid.x, team.x, config.dynamicSmemBytes, is_cooperative});
  const unsigned at_once = is_cooperative ? grid.x : 1;
  const auto prepare = [&] { blocks.assign(at_once, Block(team.x, config.dynamicSmemBytes)); };
  if (!is_dry_run) run_grid(grid.x, at_once, team.x, prepare, body);
  return cudaSuccess;
}

}  // namespace emulator

using namespace emulator;

namespace fastcl::cuda {
unsigned char (*shared_memory_of_block())
    [] { return reinterpret_cast<unsigned char (*)[]>(own_block().shared.data()); }
}  // namespace fastcl::cuda

void __syncthreads(const char* file, int line) {
  if (line == removed_line && std::string_view(file).ends_with(removed_file)) return;
  wait_for_block();
}

void __syncwarp() { wait_for_warp(); }

double __shfl_xor_sync(unsigned mask, double value, int lane_mask) {
  if (mask != 0xffffffff || blockDim.x % kWarp != 0) {
    std::fputs("the emulator shuffles only whole warps\n", stderr);
    std::abort();
  }
  double* values = own_block().next_exchange().shuffled;
  values[threadIdx.x % kWarp] = value;
  wait_for_warp();
  return values[threadIdx.x % kWarp ^ lane_mask];
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  constexpr const char* kNames[] = {"no error",
                                    "invalid argument",
                                    "invalid configuration argument",
                                    "invalid device ordinal",
                                    "no kernel image is available for execution on the device",
                                    "too many blocks in cooperative launch"};
  return kNames[error];
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDeviceCount) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  if (device < 0 || device >= kDeviceCount) return cudaErrorInvalidDevice;
  *value = kGpus[device].limits[name];
  return cudaSuccess;
}
