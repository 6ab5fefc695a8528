// A wide recurrence in one launch. A group of blocks holds the recurrent matrix in its registers,
// and takes up to 8 rows of the batch through all of time, and then the next. Each block owns some
// units of the state, and each of its threads one unit of one row. A step is two barriers and one
// trip through L2.
//
// `Pass<Problem>` says what happens to a unit. It is built for one unit of one row, and has
//   start(), finish()       before the row's first step and after its last;
//   inputs(step, read)      what a step needs from global memory, by `read(address, is_there)`;
//   advance(step, ...)      the step itself, as each kernel below calls it.
#pragma once

#include "cuda/recurrent.cuh"
#include "cuda/wide/mail.cuh"

namespace fastcl::cuda {

constexpr int kWideWarps = kWideThreads / kWarp;

template <class Problem>
struct Pass;

// Sizes that follow from a pass and its tile.
template <class Problem, class Tile>
struct Shape {
  using Pass = cuda::Pass<Problem>;
  static constexpr int kWidth = Tile::kWidth, kUnits = Tile::kUnits;
  static constexpr int kOwn = Pass::kGates * kUnits;  // a block's rows of the matrix
  static constexpr int kMail = kWidth * kRows / 4;    // the uint4 of a whole state, for all rows
  static_assert(kUnits * kRows <= kWideThreads && kMail % kWideThreads == 0);
};

// How a launch is shared out.
struct Groups {
  const uint4* weights;  // packed for each block of a group
  uint4* mail;           // two slots for each group
  int count, blocks, rows;
  int block_weights, slot_size;  // in uint4
};

// A thread's place in that.
template <int kUnits>
struct Place {
  __device__ explicit Place(const Groups& groups)
      : group(blockIdx.x / groups.blocks),
        block(blockIdx.x % groups.blocks),
        slot(threadIdx.x / kUnits),
        own_unit(threadIdx.x % kUnits),
        unit(block * kUnits + own_unit) {}

  // Calls `visit(row)` for each lot of rows. A unit that only pads the state gets none that exists.
  template <class Problem, class Visit>
  __device__ __forceinline__ void for_each_row(const Problem& p, const Groups& groups,
                                               const Visit& visit) const {
    const int own_slot = unit < Pass<Problem>::state_size(p) ? slot : kRows;
    for (Index first = group * groups.rows; first < p.batch; first += groups.count * groups.rows) {
      visit(row_among(p, first, groups.rows, own_slot));
    }
  }

  const int group, block, slot, own_unit, unit;
};

// Loads a step's inputs, and brings those of a later one into L2. It does no arithmetic on them,
// so the loads stay in flight during the exchange and the product.
template <class Pass>
__device__ __forceinline__ auto fetch(const Pass& pass, int step) {
  using T = typename Pass::Value;
  constexpr int kAhead = 4;
  const bool has_later = step < pass.row.length - kAhead, has_step = step < pass.row.length;
  pass.inputs(step + kAhead, [&](const T* address, bool is_there) {
    if (has_later && is_there) prefetch(address);
    return T{};
  });
  return pass.inputs(
      step, [&](const T* address, bool is_there) { return has_step && is_there ? *address : T{}; });
}

// Every block gathers the whole state, and multiplies it by the rows of its own units.
// `advance(step, sums, inputs)` gets one sum for each gate, and returns the unit's next state.
template <class S>
struct Gather {
  static constexpr int kOut = 2, kSlices = kWideWarps * kOut * kFragment / S::kOwn;
  static constexpr int kIn = S::kWidth / kFragment / kSlices;

  uint4 operand[S::kMail];
  float sums[kSlices][kRows][S::kOwn + 4];  // The padding puts rows in different banks.
};

template <class Problem, class Tile>
__global__ void __launch_bounds__(kWideThreads, 1) gather_kernel(Problem p, Groups groups) {
#if FASTCL_WIDE_CODE
  using S = Shape<Problem, Tile>;
  using G = Gather<S>;
  using T = typename S::Pass::Value;
  G& shared = *reinterpret_cast<G*>(shared_memory);
  const Place<S::kUnits> at(groups);

  // Warps split the block's rows of the matrix, and then the state into slices.
  const int warp = threadIdx.x / kWarp, slice = warp % G::kSlices;
  const int first_out = warp / G::kSlices * G::kOut, first_in = slice * G::kIn;
  const Fragments<T, G::kOut, G::kIn, S::Pass::kSplitsState> weights(
      groups.weights + at.block * groups.block_weights, S::kWidth / kFragment, first_out, first_in);

  // The mail has the operand's layout. The columns of rows that are not in use reach no result.
  Mail mail(groups.mail + at.group * 2 * groups.slot_size, groups.slot_size);
  const int address = operand_index(at.unit, at.slot) * 4 + at.unit % 4;
  const bool receives = int(threadIdx.x) % kWarp / 4 < groups.rows;

  at.for_each_row(p, groups, [&](const Row& row) {
    typename S::Pass pass(p, row, at.unit);
    float state = row.exists() ? pass.start() : 0;
#pragma unroll 1
    for (int step = 0; step < row.longest; ++step) {
      if (at.slot < groups.rows) mail.send_word(address, split<T>(state));
      const auto inputs = fetch(pass, step);
      if (receives) {
        mail.receive<S::kMail>(0, groups.blocks * S::kUnits * kRows / 4,
                               [&](int i, uint4 words) { shared.operand[i] = as_operand(words); });
      }
      mail.end_turn();
      __syncthreads();
      weights.multiply(shared.operand + first_in * kWarp, [&](int pair, float4 values) {
        spread(shared.sums[slice], first_out * kFragment / 2 + pair, values);
      });
      __syncthreads();
      state = 0;
      if (step < row.length) {
        Vector<float, S::Pass::kGates> sums{};
#pragma unroll
        for (int gate = 0; gate < S::Pass::kGates; ++gate) {
#pragma unroll
          for (const auto& part : shared.sums) {
            sums[gate] += part[at.slot][gate * S::kUnits + at.own_unit];
          }
        }
        state = pass.advance(step, sums, inputs);
      }
    }
    if (row.exists()) pass.finish();
  });
#endif
}

// The transposed product, for an LSTM's deltas, which are four times too many to gather. Every
// block multiplies just its own, and scatters the partial sums to the owners of their units.
// `advance(step, carried, inputs)` gets the sum from the step before, and returns the deltas.
template <class S>
struct Scatter {
  static constexpr int kOut = S::kWidth / kFragment / kWideWarps, kIn = S::kOwn / kFragment;
  static constexpr int kLetter = S::kUnits * kRows / 4;  // the uint4 from one block to another

  uint4 operand[kIn * kWarp];
  float sums[kWideThreads / kLetter][kRows][S::kUnits + 4];
};

template <class Problem, class Tile>
__global__ void __launch_bounds__(kWideThreads, 1) scatter_kernel(Problem p, Groups groups) {
#if FASTCL_WIDE_CODE
  using S = Shape<Problem, Tile>;
  using G = Scatter<S>;
  using T = typename S::Pass::Value;
  G& shared = *reinterpret_cast<G*>(shared_memory);
  const Place<S::kUnits> at(groups);

  const int first_out = threadIdx.x / kWarp * G::kOut;
  const Fragments<T, G::kOut, G::kIn, S::Pass::kSplitsState> weights(
      groups.weights + at.block * groups.block_weights, G::kIn, first_out, 0);

  // A slot is [receiver, sender, letter], and a letter has the layout of the product's outputs.
  Mail mail(groups.mail + at.group * 2 * groups.slot_size, groups.slot_size);
  const int inbox = groups.blocks * G::kLetter;
  const bool has_rows = int(threadIdx.x) % 4 * 2 < groups.rows;

  at.for_each_row(p, groups, [&](const Row& row) {
    typename S::Pass pass(p, row, at.unit);
    float carried = row.exists() ? pass.start() : 0;
    auto inputs = fetch(pass, 0);
#pragma unroll 1
    for (int step = 0; step < row.longest; ++step) {
      const Quad<float> deltas =
          step < row.length ? pass.advance(step, carried, inputs) : Quad<float>{};
      if (at.slot < groups.rows) {
#pragma unroll
        for (int gate = 0; gate < S::Pass::kGates; ++gate) {
          put(shared.operand, gate * S::kUnits + at.own_unit, at.slot, split<T>(deltas[gate]));
        }
      }
      inputs = fetch(pass, step + 1);
      __syncthreads();
      weights.multiply(shared.operand, [&](int pair, float4 values) {
        const int index = (first_out * kFragment / 2 + pair) * 4 + threadIdx.x % 4;
        const int receiver = index / G::kLetter;
        if (has_rows && receiver < groups.blocks) {
          mail.send_floats(receiver * inbox + at.block * G::kLetter + index % G::kLetter, values);
        }
      });
      if (has_rows) {
        float4 total{};
        mail.receive<S::kMail>(at.block * inbox, inbox, [&](int, uint4 w) {
          total = {total.x + __uint_as_float(w.x), total.y + __uint_as_float(w.y),
                   total.z + __uint_as_float(w.z), total.w + __uint_as_float(w.w)};
        });
        spread(shared.sums[threadIdx.x / G::kLetter], threadIdx.x % G::kLetter / 4, total);
      }
      mail.end_turn();
      __syncthreads();
      if (step < row.length) {
        carried = 0;
#pragma unroll
        for (const auto& part : shared.sums) carried += part[at.slot][at.own_unit];
      }
    }
    if (row.exists()) pass.finish(carried);
  });
#endif
}

// For a pass's `finish`: zeros past a row's end, for one unit of a [B, T, width] array.
template <class T>
__device__ void clear_unit_padding(const Row& row, T* array, int width, int unit) {
  const Sequence<T> values = row.forwards(array, width);
#pragma unroll 1
  for (int step = row.length; step < row.steps; ++step) values(step, unit) = T{};
}

}  // namespace fastcl::cuda
