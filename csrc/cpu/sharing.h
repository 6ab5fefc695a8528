// How threads share a recurrent layer.
//
// Usually each takes its own batch rows through all of time, and never waits for another. But with
// few rows, some would be idle, or each would read all the weights at every step to do little with
// them. There they share the columns of each product, and each keeps its weights in its own cache.
#pragma once

#include "cpu/simd.h"

namespace fastcl::cpu {
namespace {

struct Workload {
  Index batch, steps;
  Index input_weights, recurrent_weights;
  Index products_per_step;  // that must follow one another
  Index layers = 1;         // of this size, which may run side by side
};

// The threads of one call. Either those over rows or those over columns are just the leader.
struct Workers {
  // Calls `job(layer, group)` for each layer and each group of rows.
  template <class Problem, class Job>
  void for_each_group(const Problem& p, Index layers, const Job& job) const {
    const RowGroups groups(p.lengths, p.batch, p.steps, over_rows.size, layers);
    over_rows.for_each(layers * groups.count,
                       [&](Index i) { job(i / groups.count, groups[i % groups.count]); });
  }

  template <class Problem, class Job>
  void for_each_group(const Problem& p, const Job& job) const {
    for_each_group(p, 1, [&](Index, const RowGroup& group) { job(group); });
  }

  Team all, over_rows;
  Team for_inputs, for_steps;  // over the columns of the input's product, and of a step's
};

// Reading a weight takes about as long as this many multiply-adds.
constexpr Index kReadCost = 4;

inline int threads_for(const Workload& w, int threads) {
  constexpr double kWorkOfOneTurn = 1e8;  // on a core, before the scheduler gives it to another
  const double uses = 1.0 * w.layers * w.steps * larger(w.batch, kReadCost);
  const double work = uses * (w.input_weights + w.recurrent_weights);
  threads = useful_threads(threads, work);
  return threads > 1 && work < kWorkOfOneTurn && is_machine_busy() ? 1 : threads;
}

// Calls `run(workers)`, with denormals flushed. No result depends on how the work is shared.
// `python bench/crossover.py` runs the shapes at the edges of these rules.
template <class T, class Run>
void with_workers(const Workload& w, int most_threads, const Run& run) {
  constexpr Index kBytesPerMeeting = 64 << 10;  // of weights for each thread, to repay a meeting
  constexpr Index kBytesPerRow = 384 << 10;     // of weights, whose reading one more row will hide

  const int threads = threads_for(w, most_threads);
  const Index bytes = w.recurrent_weights * sizeof(T);
  const double input_work = 1.0 * w.batch * w.steps * w.input_weights;
  const int for_rows = smaller(threads, w.batch * w.layers);
  const int for_steps = smaller(threads, larger(1, bytes / w.products_per_step / kBytesPerMeeting));
  const int for_inputs = useful_threads(threads, input_work / kReadCost);

  const Index few_rows = smaller(threads * (2 + bytes / kBytesPerRow) - 1, RowGroup::kCapacity);
  const bool by_columns = for_rows == 1 || (w.batch <= few_rows && for_steps >= for_rows);

  const FlushDenormals flush;
  with_team(by_columns ? larger(for_steps, for_inputs) : for_rows, [&](const Team& all) {
    const Team alone, some{static_cast<int>(smaller(all.size, for_steps)), all.helpers};
    run(by_columns ? Workers{all, alone, all, some} : Workers{all, all, alone, alone});
  });
}

}  // namespace
}  // namespace fastcl::cpu
