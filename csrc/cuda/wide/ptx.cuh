// The instructions of the wide kernels that C++ cannot name. The tests' emulator has its own file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "arguments.h"

// Older GPUs lack bfloat16 and this `mma`. For them each kernel is a stub, and is never launched.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define FASTCL_WIDE_CODE 0
#else
#define FASTCL_WIDE_CODE 1
#endif

namespace fastcl::cuda {

__device__ inline float widened(BFloat16 value) {
  return __uint_as_float(std::uint32_t{value.bits} << 16);
}

__device__ inline float widened(Float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

__device__ inline void store(BFloat16& target, float value) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(target.bits) : "f"(value));
}

__device__ inline void store(Float16& target, float value) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(target.bits) : "f"(value));
}

// c += a b for a whole warp, with a 16 x 16 and b 16 x 8. The first argument names their type.
#define FASTCL_MMA(Type, name)                                                               \
  __device__ inline void mma(Type, float4& c, uint4 a, std::uint32_t b0, std::uint32_t b1) { \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                      \
                 ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                \
                 : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                                \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));                \
  }
FASTCL_MMA(BFloat16, "bf16")
FASTCL_MMA(Float16, "f16")
#undef FASTCL_MMA

// Stores and loads that meet in L2. Each word is atomic, but a vector as a whole is not.
__device__ inline void send(std::uint32_t* to, std::uint32_t word) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

__device__ inline void send(uint4* to, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

__device__ inline uint4 peek(const uint4* from) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from)
               : "memory");
  return words;
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace fastcl::cuda
