// The caller's thread runs each CUDA thread in turn, as far as its next barrier or poll. A block
// runs as far ahead of the others as it can, which is the hardest order for their exchange.
#if defined(__APPLE__)
#define _XOPEN_SOURCE 600  // for ucontext.h
#define _DARWIN_C_SOURCE
#endif
#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <span>
#include <stdexcept>

#include "scheduler.h"

namespace emulator {
namespace {

constexpr std::size_t kStackBytes = 32 * 1024;
constexpr int kPatience = 20;  // polls in a row, enough to read a thread's mail twice over

enum State { kNew, kPolling, kAtWarpBarrier, kAtBlockBarrier, kReleased, kDone };

// Only a fiber's start takes a ucontext, since switching those costs a system call.
struct Fiber {
  jmp_buf place;
  State state = kNew;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

using Fibers = std::span<Fiber>;

jmp_buf scheduler;
Fiber* running;
const std::function<void()>* kernel;

void pause_at(State state) {
  running->state = state;
  if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

void run_thread() {
  (*kernel)();
  pause_at(kDone);
}

void resume(Fiber& fiber) {
  running = &fiber;
  if (_setjmp(scheduler)) return;
  if (running->state != kNew) _longjmp(running->place, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = running->stack.get();
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, run_thread, 0);
  setcontext(&start);
}

bool all_are(Fibers group, State state) {
  return std::ranges::all_of(
      group, [&](const Fiber& fiber) { return fiber.state == state || fiber.state == kDone; });
}

// Opens a barrier if all wait there, and says whether it did.
bool release(Fibers group, State barrier) {
  if (!all_are(group, barrier) || all_are(group, kDone)) return false;
  for (Fiber& fiber : group) fiber.state = fiber.state == kDone ? kDone : kReleased;
  return true;
}

// Runs a block until it is done or waits for another, and says whether it got anywhere.
bool run_block(Fibers block) {
  bool has_moved = false;
  for (int idle = 0; idle < kPatience && !all_are(block, kDone); ++idle) {
    for (unsigned first = 0; first < block.size(); first += kWarp) {
      const Fibers warp = block.subspan(first, std::min<std::size_t>(kWarp, block.size() - first));
      do {
        for (Fiber& fiber : warp) {
          const State before = fiber.state;
          if (before != kNew && before != kPolling && before != kReleased) continue;
          threadIdx = {static_cast<unsigned>(&fiber - block.data()), 0, 0};
          resume(fiber);
          if (before != kPolling || fiber.state != kPolling) has_moved = true, idle = 0;
        }
      } while (release(warp, kAtWarpBarrier));
    }
    release(block, kAtBlockBarrier);
  }
  return has_moved;
}

}  // namespace

void run_grid(unsigned blocks, unsigned at_once, unsigned threads,
              const std::function<void()>& prepare, const std::function<void()>& body) {
  std::vector<Fiber> wave(at_once * threads);
  kernel = &body;
  blockDim = {threads, 1, 1};
  for (unsigned first = 0; first < blocks; first += at_once) {
    prepare();
    for (Fiber& fiber : wave) fiber.state = kNew;
    while (!all_are(wave, kDone)) {
      bool has_moved = false;
      for (unsigned block = 0; block < at_once; ++block) {
        blockIdx = {first + block, 0, 0};
        has_moved |= run_block(Fibers(wave).subspan(block * threads, threads));
      }
      if (!has_moved) throw std::runtime_error("deadlock: no thread can go on");
    }
  }
}

void wait_for_block() { pause_at(kAtBlockBarrier); }
void wait_for_warp() { pause_at(kAtWarpBarrier); }
void let_others_run() { pause_at(kPolling); }

}  // namespace emulator
