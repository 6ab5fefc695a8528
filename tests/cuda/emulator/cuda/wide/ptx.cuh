// Stands in for the file of this name in csrc. ptx.cpp has the instructions.
#pragma once

#include <cuda_runtime.h>

#include "arguments.h"

#define FASTCL_WIDE_CODE 1

namespace fastcl::cuda {

float widened(BFloat16 value);
float widened(Float16 value);
void store(BFloat16& target, float value);
void store(Float16& target, float value);
void mma(BFloat16, float4& c, uint4 a, std::uint32_t b0, std::uint32_t b1);
void mma(Float16, float4& c, uint4 a, std::uint32_t b0, std::uint32_t b1);
void send(std::uint32_t* to, std::uint32_t word);
void send(uint4* to, uint4 words);
uint4 peek(const uint4* from);
void prefetch(const void* address);

}  // namespace fastcl::cuda
