#include "cpu/runtime.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <new>
#include <numeric>

#if defined(__linux__)
#include <sys/mman.h>
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fastcl::cpu {
namespace {

using GompParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
GompParallel gomp_parallel = nullptr;

constexpr std::align_val_t kCacheLine{64};

// Threads take the next job as they come free. No result depends on which thread ran a job.
struct JobQueue {
  Index jobs;
  void (*run)(const void*, Index);
  const void* context;
  std::atomic<Index> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
};

void drain(void* data) {
  auto& queue = *static_cast<JobQueue*>(data);
  try {
    for (Index job = queue.next++; job < queue.jobs; job = queue.next++) {
      queue.run(queue.context, job);
    }
  } catch (...) {
    if (!queue.failed.exchange(true)) queue.error = std::current_exception();
  }
}

#if defined(__x86_64__)
constexpr std::uint64_t kFlushBits = 0x8040;  // MXCSR: flush-to-zero and denormals-are-zero
std::uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlushBits = 1 << 24;  // FPCR.FZ
std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr std::uint64_t kFlushBits = 0;
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t) {}
#endif

Index count_groups(Index batch, int threads, Index repeats) {
  Index count = (batch + RowGroup::kCapacity - 1) / RowGroup::kCapacity;
  // With few jobs, an uneven last round would leave threads idle for much of the call.
  while (count < batch && count * repeats < 4 * threads && count * repeats % threads != 0) ++count;
  return count;
}

}  // namespace

void use_openmp(std::uintptr_t address) { gomp_parallel = reinterpret_cast<GompParallel>(address); }

int useful_threads(int threads, double work) {
  constexpr double kWorkPerThread = 1e5;  // A few microseconds, about the cost of waking one.
  if (!gomp_parallel) return 1;
  return static_cast<int>(std::clamp(work / kWorkPerThread, 1.0, std::max(1.0, 1.0 * threads)));
}

void run_jobs(Index jobs, int threads, void (*run)(const void*, Index), const void* context) {
  JobQueue queue{jobs, run, context};
  if (jobs > 1 && threads > 1 && gomp_parallel) {
    // 0 asks for the team that torch uses. Another size would make libgomp end or start threads.
    gomp_parallel(drain, &queue, 0, 0);
  } else {
    drain(&queue);
  }
  if (queue.error) std::rethrow_exception(queue.error);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  if (!data || bytes < 2 * kHugePage) return;
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  // It is only advice, so a refusal does not matter.
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

Scratch::Scratch(std::size_t bytes) : data(::operator new(bytes, kCacheLine)) {}
Scratch::~Scratch() { ::operator delete(data, kCacheLine); }

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

Index RowGroup::running_at(Index step) const {
  Index running = size;
  while (running > 0 && length[running - 1] <= step) --running;
  return running;
}

RowGroups::RowGroups(const Index* lengths, Index batch, Index steps, int threads, Index repeats)
    : count(count_groups(batch, threads, repeats)),
      lengths_(lengths),
      batch_(batch),
      steps_(steps),
      order_(batch * sizeof(Index)) {
  Index* order = static_cast<Index*>(order_.data);
  std::iota(order, order + batch, Index{0});
  if (lengths) {
    std::sort(order, order + batch, [&](Index a, Index b) { return length_of(a) > length_of(b); });
  }
}

RowGroups::~RowGroups() = default;

RowGroup RowGroups::operator[](Index group) const {
  RowGroup rows;
  rows.size = 0;
  for (Index rank = group; rank < batch_; rank += count, ++rows.size) {
    rows.row[rows.size] = static_cast<const Index*>(order_.data)[rank];
    rows.length[rows.size] = length_of(rows.row[rows.size]);
  }
  return rows;
}

Index RowGroups::length_of(Index row) const {
  return lengths_ ? std::clamp(lengths_[row], Index{1}, steps_) : steps_;
}

}  // namespace fastcl::cpu
