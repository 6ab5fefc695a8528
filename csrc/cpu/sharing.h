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

// Calls `run(workers)`, with denormals flushed. bench/crossover.py shows the shapes at its edges.
template <class T, class Run>
void with_workers(const Workload& w, int threads, const Run& run) {
  constexpr Index kReadCost = 4;  // Reading a weight takes as long as this many multiply-adds.
  constexpr Index kBytesPerMeeting = 64 << 10;  // the least for one thread that repays a meeting
  constexpr Index kBytesPerRow = 384 << 10;     // of weights, whose reading one more row will hide

  const double uses = 1.0 * w.layers * w.steps * larger(w.batch, kReadCost);
  threads = useful_threads(threads, uses * (w.input_weights + w.recurrent_weights));
  const Index bytes = w.recurrent_weights * sizeof(T);
  const int for_rows = smaller(threads, w.batch * w.layers);
  const int for_steps = smaller(threads, larger(1, bytes / w.products_per_step / kBytesPerMeeting));
  const int for_inputs =
      useful_threads(threads, 1.0 * w.batch * w.steps * w.input_weights / kReadCost);
  const int for_columns = larger(for_steps, for_inputs);

  const bool has_few_rows =
      w.batch < threads * (2 + bytes / kBytesPerRow) && w.batch <= RowGroup::kCapacity;
  const bool by_columns = for_rows == 1 || (has_few_rows && for_steps >= for_rows);

  const FlushDenormals flush;
  with_team(by_columns ? for_columns : for_rows, [&](const Team& all) {
    const Team alone, some{static_cast<int>(smaller(all.size, for_steps)), all.helpers};
    run(by_columns ? Workers{all, alone, all, some} : Workers{all, all, alone, alone});
  });
}

}  // namespace
}  // namespace fastcl::cpu
