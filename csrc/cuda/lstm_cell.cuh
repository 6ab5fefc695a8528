// One unit of an LSTM, for training and for scoring.
#pragma once

#include "cuda/recurrent.cuh"

namespace fastcl::cuda {

template <class T>
struct Gates {
  // `sum(block)` is the input of each gate in turn.
  template <class Sum>
  __device__ __forceinline__ explicit Gates(const Sum& sum)
      : input(sigmoid(sum(0))),
        forget(sigmoid(sum(1))),
        candidate(tanh(sum(2))),
        output(sigmoid(sum(3))) {}

  // Updates `c`, and returns h.
  __device__ __forceinline__ T advance(T& c) const {
    c = forget * c + input * candidate;
    return output * tanh(c);
  }

  __device__ static T sigmoid(T x) { return 1 / (1 + exp(-x)); }

  T input, forget, candidate, output;
};

}  // namespace fastcl::cuda
