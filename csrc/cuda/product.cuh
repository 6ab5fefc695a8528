// States times weights that are resident in shared memory.
#pragma once

#include "cuda/recurrent.cuh"

namespace fastcl::cuda {

constexpr int kUnroll = 4;       // rows of weights that a thread has in flight
constexpr int kSliceDepth = 8;   // A shallower slice costs more to add up than it saves.
constexpr int kMostSlices = 16;  // One thread adds them up.

__host__ __device__ constexpr Index useful_slices(Index depth) {
  return smaller(ceil_div(depth, kSliceDepth), kMostSlices);
}

constexpr Index useful_threads(Index depth, Index outputs) {
  return useful_slices(depth) * ceil_div(outputs, kQuad);
}

// The values of scratch for each row. Its last two quads put the rows in different banks.
__host__ __device__ constexpr Index scratch_size(Index outputs, Index threads) {
  const Index quads = ceil_div(outputs, kQuad);
  const Index cells = larger(quads, smaller(threads, kMostSlices * quads));
  return round_up(cells * kQuad, kWarp) + 2 * kQuad;
}

__host__ __device__ constexpr Index resident_size(Index depth, Index outputs) {
  return depth * round_up(outputs, kQuad);
}

// A sum of terms for R rows, each term a state times a [depth, outputs] matrix. A thread takes four
// neighbouring outputs. Spare threads split the depth into slices, whose sums are added in order.
template <class T, int R>
class Product {
 public:
  // One thread's slice of a term.
  struct Term {
    const Vector<T, R>* state;
    const Quad<T>* weights;
    int depth;
  };

  // `depth` is that of all terms together. Every division is here or in `term`, outside the loops.
  __device__ Product(T* scratch, int depth, int outputs)
      : scratch_(scratch),
        scratch_size_(scratch_size(outputs, blockDim.x)),
        outputs_(outputs),
        quads_(ceil_div(outputs, kQuad)),
        slices_(larger(1, smaller(blockDim.x / quads_, useful_slices(depth)))),
        slice_(threadIdx.x / quads_),
        first_quad_(slice_ < slices_ ? threadIdx.x % quads_ : quads_) {}

  // Each thread copies to `resident` just the weights that it will read.
  __device__ Term term(State<T, R> state, const T* weights, int depth, T* resident) const {
    const int share = round_up((depth + slices_ - 1) / slices_, kUnroll);
    const int first = smaller(slice_ * share, depth), count = smaller(share, depth - first);
    const auto* units = reinterpret_cast<const Vector<T, R>*>(state.data) + first;
    weights += first * outputs_;
    Quad<T>* copy = reinterpret_cast<Quad<T>*>(resident) + first * quads_;
    for_each_quad([&](int quad) {
#pragma unroll kUnroll
      for (int k = 0; k < count; ++k) {
        copy[k * quads_ + quad] = load(weights + k * outputs_ + quad * kQuad, quad);
      }
    });
    return {units, copy, count};
  }

  // Synchronise before reading the result, and again before the next product.
  template <class... Terms>
  __device__ __forceinline__ void compute(const Terms&... terms) const {
    for_each_quad([&](int quad) {
      Quad<T> sums[R] = {};
      (add(sums, terms, quad), ...);
#pragma unroll
      for (int r = 0; r < R; ++r) {
        reinterpret_cast<Quad<T>*>(scratch_ + r * scratch_size_)[slice_ * quads_ + quad] = sums[r];
      }
    });
  }

  // N outputs of this thread's row, `spacing` apart.
  template <int N>
  __device__ __forceinline__ Vector<T, N> results(int first, int spacing) const {
    const T* partial = scratch_ + threadIdx.x % R * scratch_size_ + first;
    Vector<T, N> sums{};
#pragma unroll kUnroll
    for (int slice = 0; slice < slices_; ++slice, partial += quads_ * kQuad) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += partial[i * spacing];
    }
    return sums;
  }

  __device__ __forceinline__ T result(int output) const { return results<1>(output, 0)[0]; }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_quad(const Visit& visit) const {
#pragma unroll 1
    for (int quad = first_quad_; quad < quads_; quad += blockDim.x) visit(quad);
  }

  // The weights of one input for a quad of outputs. Zeros fill a last, partial quad.
  __device__ __forceinline__ Quad<T> load(const T* first, int quad) const {
    Quad<T> weights;
#pragma unroll
    for (int j = 0; j < kQuad; ++j) weights[j] = quad * kQuad + j < outputs_ ? first[j] : 0;
    return weights;
  }

  // Neighbouring threads read neighbouring weights, and one and the same unit of the state.
  __device__ __forceinline__ void add(Quad<T> (&sums)[R], const Term& term, int quad) const {
    const Quad<T>* first = term.weights + quad;
    const Vector<T, R>* state = term.state;
    const auto add_next_input = [&] {
      const Quad<T> weights = *first;
      const Vector<T, R> unit = *state++;
      first += quads_;
#pragma unroll
      for (int r = 0; r < R; ++r) {
#pragma unroll
        for (int j = 0; j < kQuad; ++j) sums[r][j] += unit[r] * weights[j];
      }
    };
    // No branch comes between the loads of a round. Only the last slice has a remainder.
    int left = term.depth;
#pragma unroll 1
    for (; left >= kUnroll; left -= kUnroll) {
#pragma unroll
      for (int k = 0; k < kUnroll; ++k) add_next_input();
    }
#pragma unroll 1
    for (; left > 0; --left) add_next_input();
  }

  T* scratch_;
  int scratch_size_, outputs_, quads_, slices_, slice_, first_quad_;
};

}  // namespace fastcl::cuda
