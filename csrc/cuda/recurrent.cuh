// What the recurrent kernels share. A block owns R batch rows for all of time, keeps their states
// in shared memory, and multiplies them by weights that are there too or stream from the L2 cache.
#pragma once

#include <math.h>

#include "cuda/launch.cuh"

namespace fastcl::cuda {

constexpr int kRecurrentThreads = 512;
constexpr int kManyRows = 4;  // A block has one row or this many.

// States are read four values at a time, so every array in shared memory is padded to fours.
constexpr int kQuad = 4;
template <class T>
struct alignas(kQuad * sizeof(T)) Quad {
  T value[kQuad];
};

// Hands out shared memory. On the host, with no base, it only measures.
class Carver {
 public:
  __host__ __device__ explicit Carver(unsigned char* base) : base_(base) {}

  template <class T>
  __host__ __device__ T* take(Index count) {
    T* array = base_ ? reinterpret_cast<T*>(base_ + bytes) : nullptr;
    bytes += round_up(count * sizeof(T), sizeof(Quad<double>));
    return array;
  }

  Index bytes = 0;

 private:
  unsigned char* base_;
};

// [R, width] values in shared memory.
template <class T>
struct State {
  __host__ __device__ State(Carver& carver, int rows, Index width)
      : width(static_cast<int>(width)),
        stride(static_cast<int>(round_up(width, kQuad))),
        data(carver.take<T>(rows * round_up(width, kQuad))) {}

  __device__ T& operator()(int r, int unit) const { return data[r * stride + unit]; }

  int width, stride;
  T* data;
};

// Shares the units of R rows among the block's threads. A thread gets the same ones each time.
template <int R, class Visit>
__device__ __forceinline__ void for_each_unit(int width, const Visit& visit) {
  for (int i = threadIdx.x; i < R * width; i += blockDim.x) {
    visit(R == 1 ? 0 : i / width, R == 1 ? i : i % width);
  }
}

// The rows of this block. One past the batch's end has length 0.
template <int R>
struct BlockRows {
  __device__ BlockRows(Index tile, Index batch, Index steps, const Index* lengths, Index* shared)
      : first(tile * R), batch(batch), steps(steps), lengths(lengths), length(shared) {
    if (threadIdx.x < R) {
      const Index row = first + threadIdx.x;
      shared[threadIdx.x] = row >= batch ? 0
                            : lengths    ? larger(1, smaller(lengths[row], steps))
                                         : steps;
    }
    __syncthreads();
    for (int r = 0; r < R; ++r) longest = larger(longest, length[r]);
  }

  __device__ bool exists(int r) const { return first + r < batch; }

  // The host never reads lengths, so one that had to be clamped is reported as NaN.
  __device__ bool is_clamped(int r) const {
    return lengths && exists(r) && lengths[first + r] != length[r];
  }

  // The offset of a value in a [B, T, width] array.
  __device__ Index at(int r, Index step, int width, int unit) const {
    return ((first + r) * steps + step) * width + unit;
  }

  Index first, batch, steps, longest = 0;
  const Index *lengths, *length;
};

template <int R, class T>
__device__ void clear_padding(const BlockRows<R>& rows, T* array, int width) {
  for (int r = 0; r < R && rows.exists(r); ++r) {
    const Index end = rows.at(r, rows.steps, width, 0);
    for (Index i = rows.at(r, rows.length[r], width, 0) + threadIdx.x; i < end; i += blockDim.x) {
      array[i] = 0;
    }
  }
}

template <class T>
__device__ T gradient_at(const Strided<T>& grad, Index row, Index step, int unit) {
  if (!grad.data) return 0;
  return grad.data[row * grad.row_stride + step * grad.step_stride + unit * grad.unit_stride];
}

// Copies weights into shared memory if they are to be resident. Synchronise before reading them.
template <bool kResident, class T>
__device__ __forceinline__ const T* stage(const T* weights, int count, T* shared) {
  if constexpr (kResident) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) shared[i] = weights[i];
  }
  return kResident ? shared : weights;
}

// A state times a [state.width, outputs] matrix.
template <class T>
struct Term {
  State<T> state;
  const T* weights;
};

// A sum of terms for R rows. Threads take one output each; where outputs are fewer than threads,
// slices of threads also split the inner dimension, and their sums are added in order.
template <class T, int R>
class Product {
 public:
  // `scratch` holds R * max(outputs, threads) values.
  __device__ Product(T* scratch, int outputs, int depth)
      : scratch_(scratch),
        outputs_(outputs),
        slices_(static_cast<int>(larger(1, smaller(blockDim.x / outputs, depth / (2 * kQuad))))) {}

  // Synchronise before reading the result, and again before the next product.
  template <class... Terms>
  __device__ __forceinline__ void compute(const Terms&... terms) const {
    for (int cell = threadIdx.x; cell < slices_ * outputs_; cell += blockDim.x) {
      T sums[R] = {};
      (add(sums, terms, cell / outputs_, cell % outputs_), ...);
#pragma unroll
      for (int r = 0; r < R; ++r) scratch_[r * slices_ * outputs_ + cell] = sums[r];
    }
  }

  __device__ T operator()(int r, int output) const {
    T sum = 0;
    for (int slice = 0; slice < slices_; ++slice) {
      sum += scratch_[(r * slices_ + slice) * outputs_ + output];
    }
    return sum;
  }

 private:
  // Neighbouring threads read neighbouring weights, and one and the same quad of the state.
  __device__ __forceinline__ void add(T (&sums)[R], const Term<T>& term, int slice,
                                      int output) const {
    const T* weights = term.weights + output;
    int k = slice * kQuad;
#pragma unroll 2
    for (; k + kQuad <= term.state.width; k += slices_ * kQuad) {
      T weight[kQuad];
#pragma unroll
      for (int j = 0; j < kQuad; ++j) weight[j] = weights[(k + j) * outputs_];
#pragma unroll
      for (int r = 0; r < R; ++r) {
        const Quad<T> quad = *reinterpret_cast<const Quad<T>*>(&term.state(r, k));
#pragma unroll
        for (int j = 0; j < kQuad; ++j) sums[r] += quad.value[j] * weight[j];
      }
    }
    // Only the slice that has reached the last, partial quad is still inside the state.
    for (; k < term.state.width; ++k) {
#pragma unroll
      for (int r = 0; r < R; ++r) sums[r] += term.state(r, k) * weights[k * outputs_];
    }
  }

  T* scratch_;
  int outputs_, slices_;
};

// Every block reads streamed weights at every step. That pays only while they stay in the L2
// cache, and take one processor no longer than the reference's launches would: some tens of
// microseconds.
inline bool can_stream(const Limits& limits, Index bytes) {
  return bytes <= smaller(limits.cache_bytes, Index{4} << 20);
}

struct Plan {
  Grid grid(Index batch, Index repeats) const {
    if (rows == 0) throw std::runtime_error("no CUDA kernel serves these sizes");
    return {ceil_div(batch, rows) * repeats, threads, shared_bytes};
  }

  int rows;
  bool is_resident;
  Index threads, shared_bytes;
};

// The instance of `kernel<T, R, kResident>` that a plan calls for. A function template cannot be
// passed to a function, hence the macro.
#define FASTCL_VARIANT(kernel, plan)                                              \
  (plan.rows == 1 ? (plan.is_resident ? kernel<T, 1, true> : kernel<T, 1, false>) \
                  : (plan.is_resident ? kernel<T, kManyRows, true> : kernel<T, kManyRows, false>))

// Chooses a kernel's variant. `bytes(rows, is_resident, threads)` is its shared memory, and
// `work` the most multiply-adds in one row's product. The plan has 0 rows if none fits.
template <class Bytes>
Plan plan_blocks(const Limits& limits, Index batch, Index repeats, Index work, const Bytes& bytes) {
  const Index wanted = round_up(ceil_div(work, 2 * kQuad), kWarp);
  const Index threads = smaller(wanted, smaller(kRecurrentThreads, limits.threads / kWarp * kWarp));
  for (const bool is_resident : {true, false}) {
    // Lone rows finish soonest while processors are spare. Streamed weights are worth sharing.
    const bool shares = batch > 1 && (batch * repeats > limits.processors || !is_resident);
    for (const int rows : {shares ? kManyRows : 1, 1}) {
      const Index needed = bytes(rows, is_resident, threads);
      if (needed <= limits.shared_bytes) return {rows, is_resident, threads, needed};
    }
  }
  return {};
}

}  // namespace fastcl::cuda
