// One host thread for each CUDA thread.
#include <barrier>
#include <deque>
#include <thread>

#include "scheduler.h"

namespace emulator {
namespace {

struct Barriers {
  explicit Barriers(unsigned threads) : block(threads) {
    for (unsigned first = 0; first < threads; first += kWarp) {
      warps.emplace_back(std::min(kWarp, threads - first));
    }
  }

  std::barrier<> block;
  std::deque<std::barrier<>> warps;
};

std::deque<Barriers> wave;

Barriers& own_barriers() { return wave[blockIdx.x % wave.size()]; }

}  // namespace

void run_grid(unsigned blocks, unsigned at_once, unsigned threads,
              const std::function<void()>& prepare, const std::function<void()>& body) {
  std::barrier between_waves(at_once * threads, [&]() noexcept {
    wave.clear();
    while (wave.size() < at_once) wave.emplace_back(threads);
    prepare();
  });
  std::vector<std::jthread> team;
  for (unsigned index = 0; index < at_once * threads; ++index) {
    team.emplace_back([&, index] {
      threadIdx = {index % threads, 0, 0};
      blockDim = {threads, 1, 1};
      for (blockIdx = {index / threads, 0, 0}; blockIdx.x < blocks; blockIdx.x += at_once) {
        between_waves.arrive_and_wait();
        body();
        own_barriers().warps[threadIdx.x / kWarp].arrive_and_drop();
        own_barriers().block.arrive_and_drop();
      }
    });
  }
}

void wait_for_block() { own_barriers().block.arrive_and_wait(); }
void wait_for_warp() { own_barriers().warps[threadIdx.x / kWarp].arrive_and_wait(); }
void let_others_run() { std::this_thread::yield(); }

}  // namespace emulator
