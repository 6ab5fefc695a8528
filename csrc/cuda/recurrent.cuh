// What the recurrent kernels share. In a narrow one, a block owns R batch rows for all of time, and
// keeps their states in shared memory. Between products, a thread keeps the same row and units.
#pragma once

#include <math.h>

#include <type_traits>

#include "cuda/launch.cuh"

namespace fastcl::cuda {

constexpr int kQuad = 4;
constexpr int kWidestLoad = 16;  // bytes

// Neighbouring values that move in as few loads as possible.
template <class T, int N>
struct alignas(smaller(N * sizeof(T), kWidestLoad)) Vector {
  __device__ T& operator[](int i) { return values[i]; }
  __device__ T operator[](int i) const { return values[i]; }

  T values[N];
};

template <class T>
using Quad = Vector<T, kQuad>;

// Hands out shared memory. On the host, with no base, it only measures.
class Carver {
 public:
  __host__ __device__ explicit Carver(unsigned char* base) : base_(base) {}

  template <class T>
  __host__ __device__ T* take(Index count) {
    T* array = base_ ? reinterpret_cast<T*>(base_ + bytes) : nullptr;
    bytes += round_up(count * sizeof(T), kWidestLoad);
    return array;
  }

  Index bytes = 0;

 private:
  unsigned char* base_;
};

// [width, R] values in shared memory, so that one load gives a unit of every row.
template <class T, int R>
struct State {
  // A unit of this thread's row.
  __device__ T& operator[](int unit) const { return data[unit * R + threadIdx.x % R]; }

  T* data;
};

// One row of a [B, T, width] array, in the order of a pass's steps.
template <class T>
struct Sequence {
  __device__ T& operator()(int step, int unit) const { return first[Index{step} * stride + unit]; }

  T* first;
  int stride;
};

// The same for an incoming gradient, which may be absent.
template <class T>
struct Gradients {
  __device__ T operator()(int step, int unit) const { return first ? *address(step, unit) : T{}; }

  __device__ const T* address(int step, int unit) const {
    return first + step * stride + unit * unit_stride;
  }

  const T* first;
  Index stride, unit_stride;
};

// The batch row of this thread. One past the batch's end has length 0.
struct Row {
  __device__ bool exists() const { return length > 0; }

  // The offset of a value in a [B, width] array.
  __device__ Index at(int width, int unit) const { return index * width + unit; }

  // From an optional [B, width] array.
  template <class T>
  __device__ T read(const T* array, int width, int unit) const {
    return array && exists() ? array[at(width, unit)] : T{};
  }

  template <class T>
  __device__ Sequence<T> forwards(T* array, int width) const {
    return {array + index * steps * width, width};
  }

  // Each row starts at its own end.
  template <class T>
  __device__ Sequence<T> backwards(T* array, int width) const {
    return {array + (index * steps + length - 1) * width, -width};
  }

  template <class T>
  __device__ Gradients<T> backwards(const Strided<T>& grad) const {
    const Index offset = index * grad.row_stride + (length - 1) * grad.step_stride;
    return {grad.data ? grad.data + offset : nullptr, -grad.step_stride, grad.unit_stride};
  }

  Index index;
  int steps, length;
  int longest;      // of those that run together
  bool is_clamped;  // The host never reads lengths, so a bad one is reported as NaN.
};

// Offsets have 64 bits, but 32 for time save many instructions in each step.
inline void check_steps(Index steps) {
  if (steps > INT32_MAX) throw std::runtime_error("the sequences are too long for a CUDA kernel");
}

// The batch row `first + slot`, among `count` that run together.
template <class Problem>
__device__ __forceinline__ Row row_among(const Problem& p, Index first, int count, int slot) {
  const auto length = [&](Index row) -> int {
    return row >= p.batch ? 0 : p.lengths ? larger(1, smaller(p.lengths[row], p.steps)) : p.steps;
  };
  Row row{first + slot, static_cast<int>(p.steps), slot < count ? length(first + slot) : 0, 0,
          false};
  for (int r = 0; r < count; ++r) row.longest = larger(row.longest, length(first + r));
  row.is_clamped = p.lengths && row.exists() && p.lengths[row.index] != row.length;
  return row;
}

template <int R, class Problem>
__device__ Row own_row(const Problem& p, Index tile) {
  return row_among(p, tile * R, R, threadIdx.x % R);
}

// Shares out the units of a row among its threads.
template <int R, class Visit>
__device__ __forceinline__ void for_each_unit(int width, const Visit& visit) {
#pragma unroll 1
  for (int unit = threadIdx.x / R; unit < width; unit += blockDim.x / R) visit(unit);
}

template <int R, class T>
__device__ void clear_padding(const Row& row, T* array, int width) {
  if (!row.exists()) return;
  const Index first = (row.index * row.steps + row.length) * width;
  const Index end = (row.index + 1) * row.steps * width;
#pragma unroll 1
  for (Index i = first + threadIdx.x / R; i < end; i += blockDim.x / R) array[i] = 0;
}

// Calls `fetch(step, unit)` as soon as the step before is done, so that its loads are in flight
// during the products. `fetch` must only load: arithmetic on a loaded value would wait for it.
template <int R, class Fetch>
class Prefetcher {
  using Value = std::decay_t<std::invoke_result_t<Fetch, int, int>>;

 public:
  __device__ Prefetcher(const Row& row, int width, const Fetch& fetch)
      : fetch_(fetch),
        unit_(threadIdx.x / R),
        width_(width),
        steps_(unit_ < width ? row.length : 0) {
    prefetch(0);
  }

  // Calls `visit(unit, value)` if the row still runs. Call it once for each step in turn. Only a
  // thread's first unit is fetched early: it has more only where the products dwarf the wait.
  template <class Visit>
  __device__ __forceinline__ void for_each_unit(int step, const Visit& visit) {
    if (step >= steps_) return;
#pragma unroll 1
    for (int unit = unit_;; value_ = fetch_(step, unit)) {
      visit(unit, value_);
      unit += blockDim.x / R;
      if (unit >= width_) break;
    }
    prefetch(step + 1);
  }

 private:
  __device__ __forceinline__ void prefetch(int step) {
    if (step < steps_) value_ = fetch_(step, unit_);
  }

  Fetch fetch_;
  int unit_, width_, steps_;
  Value value_{};
};

template <int R, class Fetch>
__device__ Prefetcher<R, Fetch> prefetcher(const Row& row, int width, const Fetch& fetch) {
  return {row, width, fetch};
}

}  // namespace fastcl::cuda
