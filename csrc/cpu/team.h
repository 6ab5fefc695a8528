// Threads that stay together for a whole call, so that even one step of a recurrence can be shared.
//
// The calling thread leads: it runs the kernel, and offers each helper a part of the work in hand.
// It takes back any part that is still on offer when its own is done. So no step waits for a
// thread that a busy machine has not let run, and no result depends on who did a part.
//
// The templates here take lambdas, whose types are unique, so each instantiation belongs to one
// instruction set. Nothing else is inline, for the reason in runtime.h.
#pragma once

#include <cstdint>

#include "arguments.h"

namespace fastcl::cpu {

// Takes the address of GOMP_parallel in the OpenMP runtime that torch has loaded. The extension
// links no runtime of its own, so it can never bring a second one. With 0, kernels use one thread.
void use_openmp(std::uintptr_t gomp_parallel);

// How many of `threads` are worth waking for this many multiply-adds.
int useful_threads(int threads, double work);

// Whether OpenMP has lately kept a call waiting. It ends none before all its threads have had a
// turn on a core, which on a busy machine takes milliseconds.
bool is_machine_busy();

struct Span {
  Index first, end;
};

// A callable with its type erased.
template <class Argument>
struct Callback {
  void (*run)(const void* context, Argument);
  const void* context;
};

template <class Argument, class Function>
Callback<Argument> callback(const Function& function) {
  const auto run = [](const void* context, Argument argument) {
    (*static_cast<const Function*>(context))(argument);
  };
  return {run, &function};
}

struct Helper;

// By default it is the calling thread alone. An exception in any part is rethrown to the leader.
struct Team {
  // Cuts [0, count) at multiples of `grain`, and calls `work(span)` for each piece. The same piece
  // goes to the same thread every time, which finds its data in its own cache.
  template <class Work>
  void split(Index count, Index grain, const Work& work) const {
    if (size == 1 || count <= grain) return work(Span{0, count});
    split_among_helpers(count, grain, callback<Span>(work));
  }

  // Calls `job(i)` for each i in [0, jobs). A thread takes the next job as it comes free.
  template <class Job>
  void for_each(Index jobs, const Job& job) const {
    deal(jobs, callback<Index>(job));
  }

  void split_among_helpers(Index count, Index grain, Callback<Span> work) const;
  void deal(Index jobs, Callback<Index> job) const;

  int size = 1;
  Helper* helpers = nullptr;
};

void lead_team(int threads, Callback<const Team&> lead);

// Calls `lead(team)`. The helpers treat denormals as the calling thread does.
template <class Lead>
void with_team(int threads, const Lead& lead) {
  lead_team(threads, callback<const Team&>(lead));
}

template <class Job>
void parallel_for(Index jobs, int threads, const Job& job) {
  with_team(jobs < threads ? static_cast<int>(jobs) : threads,
            [&](const Team& team) { team.for_each(jobs, job); });
}

}  // namespace fastcl::cpu
