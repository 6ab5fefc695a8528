#include "cpu/runtime.h"

#include <algorithm>
#include <new>
#include <numeric>
#include <utility>

#if defined(__linux__)
#include <sys/mman.h>
#endif
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fastcl::cpu {
namespace {

constexpr std::size_t kCacheLine = 64, kHugePage = 2 << 20;

// Memory that a thread keeps for its scratch. The allocator takes as long over a dozen small blocks
// as a kernel over a frame. Large ones it hands back to the system after each call, and faulting
// them in again can take longer than a whole sequence.
template <std::size_t kCapacity, std::size_t kAlignment>
class Arena {
 public:
  ~Arena() { ::operator delete(base_, std::align_val_t{kAlignment}); }

  // Null if it has no room.
  void* take(std::size_t bytes) {
    if (bytes >= kCapacity - used_) return nullptr;
    if (!base_) {
      base_ = static_cast<char*>(::operator new(kCapacity, std::align_val_t{kAlignment}));
      prefer_huge_pages(base_, kCapacity);
    }
    ++blocks_;
    return base_ + std::exchange(used_, used_ + whole_lines(bytes));
  }

  // Whether the block was one of its own. Blocks nearly always come back in reverse order.
  bool give_back(void* data, std::size_t bytes) {
    const auto base = reinterpret_cast<std::uintptr_t>(base_);
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(data) - base;
    if (!base_ || offset >= kCapacity) return false;
    if (offset + whole_lines(bytes) == used_) used_ = offset;
    if (--blocks_ == 0) used_ = 0;
    return true;
  }

 private:
  static std::size_t whole_lines(std::size_t bytes) {
    return (bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
  }

  char* base_ = nullptr;
  std::size_t used_ = 0, blocks_ = 0;
};

// Only the pages in use take memory, and a small layer never touches a huge one.
thread_local struct {
  Arena<256 << 10, kCacheLine> small;
  Arena<32 << 20, kHugePage> large;
} arenas;

void* allocate(std::size_t bytes) {
#if !defined(__SANITIZE_ADDRESS__)  // An arena would hide overruns.
  if (void* block = arenas.small.take(bytes)) return block;
  if (void* block = arenas.large.take(bytes)) return block;
#endif
  return ::operator new(bytes, std::align_val_t{kCacheLine});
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

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (!data || bytes < 2 * kHugePage) return;
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage;
  // It is only advice, so a refusal does not matter.
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

Scratch::Scratch(std::size_t bytes) : data(allocate(bytes)), bytes_(bytes) {}

Scratch::~Scratch() {
  if (arenas.small.give_back(data, bytes_) || arenas.large.give_back(data, bytes_)) return;
  ::operator delete(data, std::align_val_t{kCacheLine});
}

std::uint64_t FloatMode::current() { return float_mode(); }
FloatMode::FloatMode(std::uint64_t mode) : saved_(float_mode()) { set_float_mode(mode); }
FloatMode::~FloatMode() { set_float_mode(saved_); }

FlushDenormals::FlushDenormals() : FloatMode(float_mode() | kFlushBits) {}
FlushDenormals::~FlushDenormals() = default;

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
