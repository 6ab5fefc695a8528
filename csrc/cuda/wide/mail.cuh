// How the blocks of a group pass numbers to each other, through L2.
//
// At each turn every block sends to all, and then receives from all. The lowest bit of each word
// is a stamp of its turn, so a reader polls the data itself, with no flag and no fence.
//
// Turns alternate between two slots, and each slot's stamp flips from one use to the next. A block
// sends turn n only after a barrier behind its reading of turn n - 1. All senders of that turn had
// read turn n - 2, so no word is overwritten while it is still awaited.
#pragma once

#include "cuda/wide/fragments.cuh"

namespace fastcl::cuda {

constexpr int kWideThreads = 256;

class Mail {
 public:
  // Both slots start as zeros, and have `size` uint4 each.
  __device__ Mail(uint4* slots, int size) : slots_(slots), size_(size) {}

  __device__ void send_word(int index, Word word) const {
    send(reinterpret_cast<Word*>(slot()) + index, stamped(word));
  }

  __device__ void send_floats(int index, float4 v) const {
    send(slot() + index, {stamped(__float_as_uint(v.x)), stamped(__float_as_uint(v.y)),
                          stamped(__float_as_uint(v.z)), stamped(__float_as_uint(v.w))});
  }

  // The block's threads share out `count` uint4 from `first`. Each waits for its own, and calls
  // `use(index, words)` on them, with their stamps cleared and `index` counted from `first`.
  template <int kMost, class Use>
  __device__ __forceinline__ void receive(int first, int count, const Use& use) const {
    constexpr int kLoads = kMost / kWideThreads;
    const uint4* const own = slot() + first + threadIdx.x;
    const auto is_sent = [&](int j) { return j * kWideThreads + int(threadIdx.x) < count; };
    const Word wanted = stamp();
    uint4 words[kLoads];
    for (int polls = 0;; ++polls) {
#pragma unroll
      for (int j = 0; j < kLoads; ++j) {
        words[j] =
            is_sent(j) ? peek(own + j * kWideThreads) : uint4{wanted, wanted, wanted, wanted};
      }
      Word stale = 0;
#pragma unroll
      for (const uint4& w : words) {
        stale |= (w.x ^ wanted) | (w.y ^ wanted) | (w.z ^ wanted) | (w.w ^ wanted);
      }
      if (!(stale & 1)) break;
      wait(polls);
    }
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const uint4 w = words[j];
      use(j * kWideThreads + threadIdx.x, uint4{w.x & ~1u, w.y & ~1u, w.z & ~1u, w.w & ~1u});
    }
  }

  __device__ void end_turn() { ++turn_; }

 private:
  // A mistake must not hold the GPU for ever, but a shared one may keep a sender waiting. So after
  // some milliseconds a reader naps, and after some minutes of naps it gives up. No clock is read,
  // so the time for which a debugger or another process stops the kernel does not count.
  __device__ static void wait(int polls) {
    constexpr int kBusyPolls = 1 << 13, kMostPolls = 1 << 21, kNapNanoseconds = 100'000;
    if (polls < kBusyPolls) return;
    if (polls > kMostPolls) __trap();
    __nanosleep(kNapNanoseconds);
  }

  __device__ uint4* slot() const { return slots_ + turn_ % 2 * size_; }
  __device__ Word stamp() const { return ~turn_ >> 1 & 1; }
  __device__ Word stamped(Word word) const { return (word & ~1u) | stamp(); }

  uint4* slots_;
  int size_;
  unsigned turn_ = 0;
};

}  // namespace fastcl::cuda
