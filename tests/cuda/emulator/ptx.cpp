#include "cuda/wide/ptx.cuh"

#include <atomic>
#include <cmath>

#include "scheduler.h"

namespace emulator {
namespace {

std::optional<unsigned> stuck_stamp;
bool computes_products = true;

// The fragments of mma.m16n8k16, by the formulas of the PTX manual.
template <class T>
void multiply(float4& c, uint4 a, unsigned b0, unsigned b1) {
  if (!computes_products) return;
  const int group = threadIdx.x % kWarp / 4, member = threadIdx.x % 4;
  const unsigned a_words[] = {a.x, a.y, a.z, a.w}, b_words[] = {b0, b1};
  const auto element = [](const unsigned* words, int i) {
    return fastcl::cuda::widened(T{static_cast<std::uint16_t>(words[i / 2] >> i % 2 * 16)});
  };
  Block::Exchange& warp = own_block().next_exchange();
  for (int i = 0; i < 8; ++i) {
    warp.a[group + (i % 4 < 2 ? 0 : 8)][member * 2 + i % 2 + (i < 4 ? 0 : 8)] = element(a_words, i);
  }
  for (int i = 0; i < 4; ++i) {
    warp.b[member * 2 + i % 2 + (i < 2 ? 0 : 8)][group] = element(b_words, i);
  }
  wait_for_warp();
  float4 sum{};
  for (int k = 0; k < 16; ++k) {
    const float upper = warp.a[group][k], lower = warp.a[group + 8][k];
    const float left = warp.b[k][member * 2], right = warp.b[k][member * 2 + 1];
    sum = {sum.x + upper * left, sum.y + upper * right, sum.z + lower * left,
           sum.w + lower * right};
  }
  c = {c.x + sum.x, c.y + sum.y, c.z + sum.z, c.w + sum.w};
}

}  // namespace

void stick_stamps(std::optional<unsigned> bit) { stuck_stamp = bit; }
void skip_products() { computes_products = false; }

}  // namespace emulator

namespace fastcl::cuda {

float widened(BFloat16 value) { return __uint_as_float(unsigned{value.bits} << 16); }
float widened(Float16 value) { return std::bit_cast<_Float16>(value); }

void store(BFloat16& target, float value) {
  const unsigned bits = __float_as_uint(value);
  target.bits = std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void store(Float16& target, float value) {
  target = std::bit_cast<Float16>(static_cast<_Float16>(value));
}

void mma(BFloat16, float4& c, uint4 a, std::uint32_t b0, std::uint32_t b1) {
  emulator::multiply<BFloat16>(c, a, b0, b1);
}

void mma(Float16, float4& c, uint4 a, std::uint32_t b0, std::uint32_t b1) {
  emulator::multiply<Float16>(c, a, b0, b1);
}

void send(std::uint32_t* to, std::uint32_t word) {
  if (emulator::stuck_stamp) word = (word & ~1u) | *emulator::stuck_stamp;
  std::atomic_ref(*to).store(word, std::memory_order_relaxed);
}

void send(uint4* to, uint4 words) {
  send(&to->x, words.x), send(&to->y, words.y), send(&to->z, words.z), send(&to->w, words.w);
}

// Others run in the middle, since a vector need not arrive whole.
uint4 peek(const uint4* from) {
  const auto load = [](const unsigned& word) {
    return std::atomic_ref(const_cast<unsigned&>(word)).load(std::memory_order_relaxed);
  };
  const unsigned x = load(from->x), y = load(from->y);
  emulator::let_others_run();
  return {x, y, load(from->z), load(from->w)};
}

// A real load, so that the sanitizers see an address that is out of bounds.
void prefetch(const void* address) { *static_cast<const volatile char*>(address); }

}  // namespace fastcl::cuda
