// Scratch memory, the floating-point mode and the split of a batch, shared by every instruction
// set.
//
// Nothing here is inline. The linker keeps one copy of an inline function, and if it kept the
// AVX-512 copy, older processors would crash on it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arguments.h"

namespace fastcl::cpu {

// Uninitialised memory, aligned to a cache line. It must be freed by the thread that made it.
class Scratch {
 public:
  explicit Scratch(std::size_t bytes);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  void* const data;

 private:
  const std::size_t bytes_;
};

// Asks for huge pages under a large array that is about to be written for the first time. Faults
// on small pages can cost as much as the kernel that causes them. NumPy asks in the same way.
void prefer_huge_pages(void* data, std::size_t bytes);

// Sets the processor's floating-point mode on this thread, until the scope ends.
class FloatMode {
 public:
  static std::uint64_t current();

  explicit FloatMode(std::uint64_t mode);
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode();

 private:
  std::uint64_t saved_;
};

// Treats denormals as zero. Vanishing gradients are full of them, and some processors take a
// hundred cycles for each.
class FlushDenormals : FloatMode {
 public:
  FlushDenormals();
  ~FlushDenormals();
};

// The batch rows that one job takes through time, longest first, so that the rows still running
// at any step are a prefix.
struct RowGroup {
  static constexpr Index kCapacity = 66;  // Keeps a group's states in cache; 2, 3 and 6 divide it.

  Index running_at(Index step) const;

  Index size;
  Index row[kCapacity];
  Index length[kCapacity];
};

// Deals a batch into groups of nearly equal work.
class RowGroups {
 public:
  // Each group will be run `repeats` times, and those runs should keep `threads` busy.
  RowGroups(const Index* lengths, Index batch, Index steps, int threads, Index repeats);
  ~RowGroups();
  RowGroup operator[](Index group) const;

  const Index count;

 private:
  Index length_of(Index row) const;

  const Index* lengths_;
  Index batch_, steps_;
  Scratch order_;
};

}  // namespace fastcl::cpu
