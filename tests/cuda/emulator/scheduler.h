// How CUDA threads take turns. threads.cpp lets the sanitizers see their races, and fibers.cpp is
// many times faster for checking values.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <vector>

namespace emulator {

constexpr unsigned kWarp = 32;

// What the threads of one block share.
class Block {
 public:
  // Where the lanes of a warp leave their parts of a shuffle or a product.
  struct Exchange {
    double shuffled[kWarp];
    float a[16][16], b[16][8];
  };

  // Only the bytes asked for exist, and they start as NaN.
  Block(unsigned threads, std::size_t shared_bytes)
      : shared(shared_bytes, 0xff), exchanges_(2 * (threads / kWarp)), turns_(threads) {}

  // A warp alternates between two, so that each use needs only one barrier.
  Exchange& next_exchange() {
    return exchanges_[threadIdx.x / kWarp * 2 + turns_[threadIdx.x]++ % 2];
  }

  std::vector<unsigned char> shared;

 private:
  std::vector<Exchange> exchanges_;
  std::vector<unsigned> turns_;
};

Block& own_block();

// Runs `body` on each thread of each block, in waves of `at_once` blocks, and `prepare` before
// each.
void run_grid(unsigned blocks, unsigned at_once, unsigned threads,
              const std::function<void()>& prepare, const std::function<void()>& body);

// As on hardware, a thread that has returned no longer counts at a barrier.
void wait_for_block();
void wait_for_warp();

// For a thread that polls what another block writes.
void let_others_run();

}  // namespace emulator
