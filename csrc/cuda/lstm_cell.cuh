// One unit of an LSTM, for training and for scoring.
#pragma once

#include "cuda/recurrent.cuh"

namespace fastcl::cuda {

template <class T>
struct Gates {
  __device__ __forceinline__ explicit Gates(const Quad<T>& sums)
      : input(sigmoid(sums[0])),
        forget(sigmoid(sums[1])),
        candidate(tanh(sums[2])),
        output(sigmoid(sums[3])) {}

  // Updates `c`, and returns h.
  __device__ __forceinline__ T advance(T& c) const {
    c = forget * c + input * candidate;
    return output * tanh(c);
  }

  __device__ static T sigmoid(T x) { return 1 / (1 + exp(-x)); }

  T input, forget, candidate, output;
};

// What the backward pass reads for one unit and step.
template <class T>
struct Saved {
  // The gradient at each gate's input. `later` and `grad_c` come from the step after, at h and at
  // c. The latter becomes that for the step before.
  __device__ __forceinline__ Quad<T> deltas(T later, T& grad_c) const {
    const T i = gates[0], f = gates[1], g = gates[2], o = gates[3];
    const T squashed = tanh(cell), at_h = later + grad_output;
    const T at_c = grad_c + at_h * o * (1 - squashed * squashed);
    grad_c = at_c * f;
    return {at_c * g * i * (1 - i), at_c * cell_before * f * (1 - f), at_c * i * (1 - g * g),
            at_h * squashed * o * (1 - o)};
  }

  Quad<T> gates;
  T cell, cell_before, grad_output;
};

}  // namespace fastcl::cuda
