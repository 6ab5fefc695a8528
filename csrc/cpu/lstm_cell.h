// What an LSTM layer shares with the scoring of autoencoders: its weights and its cell.
#pragma once

#include "cpu/recurrent.h"

namespace fastcl::cpu {
namespace {

// The three parts of a [D + H + 1, 4H] parameter.
template <class T>
struct LstmWeights {
  LstmWeights(const T* source, Index D, Index H, Usage usage, const Team& team)
      : input({source, D, 4 * H}, for_inputs(usage), team),
        recurrent({source + D * 4 * H, H, 4 * H}, usage, team),
        bias(source + (D + H) * 4 * H, 4 * H) {}

  const Weights<T> input, recurrent;
  const Bias<T> bias;
};

// Advances the states of these `rows`. A row of `gates` is four blocks of H, so the spare lanes of
// a state get values from past a block's end, which are never used. Unless `kept(row)` is null, the
// activated gates go there, for a backward pass. That changes no bit of the states.
template <class T, class Kept>
void lstm_cell(Rows<T> gates, Rows<T> cell, Rows<T> hidden, Span rows, Index H, const Kept& kept) {
  // Two short loops let the processor overlap more iterations than one long one.
  for (Index r = rows.first; r < rows.end; ++r) {
    T* const target = kept(r);
    for (Index u = 0; u < H; u += kLanes<T>) {
      const Vec<T> input = load(gates[r] + u), candidate = load(gates[r] + 2 * H + u);
      const Vec<T> forget = sigmoid<T>(load(gates[r] + H + u));
      store(cell[r] + u, forget * load(cell[r] + u) + gated_tanh<T>(input, candidate));
      if (!target) continue;
      store_part(target, u, H, sigmoid<T>(input));
      store_part(target + H, u, H, forget);
      store_part(target + 2 * H, u, H, tanh<T>(candidate));
    }
  }
  for (Index r = rows.first; r < rows.end; ++r) {
    T* const target = kept(r);
    for (Index u = 0; u < H; u += kLanes<T>) {
      const Vec<T> output = load(gates[r] + 3 * H + u);
      store(hidden[r] + u, gated_tanh<T>(output, load(cell[r] + u)));
      if (target) store_part(target + 3 * H, u, H, sigmoid<T>(output));
    }
  }
}

}  // namespace
}  // namespace fastcl::cpu
