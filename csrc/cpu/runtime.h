// Threads, scratch memory and the split of a batch, shared by every instruction set.
//
// Nothing here is inline. The linker keeps one copy of an inline function, and if it kept the
// AVX-512 copy, older processors would crash on it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arguments.h"

namespace fastcl::cpu {

// Takes the address of GOMP_parallel in the OpenMP runtime that torch has loaded. The extension
// links no runtime of its own, so it can never bring a second one. With 0, kernels use one thread.
void use_openmp(std::uintptr_t gomp_parallel);

// How many of `threads` are worth waking for this many multiply-adds.
int useful_threads(int threads, double work);

// Calls `run(context, job)` for each job in [0, jobs), and rethrows the first exception.
void run_jobs(Index jobs, int threads, void (*run)(const void*, Index), const void* context);

// `Job` is a lambda, whose type is unique, so each instantiation belongs to one instruction set.
template <class Job>
void parallel_for(Index jobs, int threads, const Job& job) {
  const auto run = [](const void* context, Index i) { (*static_cast<const Job*>(context))(i); };
  run_jobs(jobs, threads, run, &job);
}

// Uninitialised memory, aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(std::size_t bytes);
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  void* const data;
};

// Asks for huge pages under a large array that is about to be written for the first time. Faults
// on small pages can cost as much as the kernel that causes them. NumPy asks in the same way.
void prefer_huge_pages(void* data, std::size_t bytes);

// Treats denormals as zero on this thread until the scope ends. Vanishing gradients are full of
// them, and some processors take a hundred cycles for each.
class FlushDenormals {
 public:
  FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals();

 private:
  std::uint64_t saved_;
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
