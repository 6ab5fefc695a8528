// A narrow LSTM for training: one launch for the whole time loop. Its cell is the one that scoring
// uses. A thread keeps the same units throughout, so only h and the deltas cross between threads.
#include "cuda/lstm_cell.cuh"
#include "cuda/plan.cuh"
#include "cuda/product.cuh"
#include "cuda/table.h"

namespace fastcl::cuda {
namespace {

// Forward, `state` is h. Backward, it is the four gates' deltas, and `c` is the gradient at c.
template <class T>
struct Shared {
  __host__ __device__ Shared(unsigned char* base, Index H, int rows, Index threads)
      : carver(base),
        state(carver.take<T>(rows * 4 * H)),
        c(carver.take<T>(rows * H)),
        scratch(carver.take<T>(rows * scratch_size(4 * H, threads))),
        recurrent(carver.take<T>(resident_size(4 * H, H))) {}

  Carver carver;
  T *state, *c, *scratch, *recurrent;
};

// One unit's four gates, which lie H apart.
template <class T>
__device__ Quad<T> read_gates(const T* first, int H) {
  return {first[0], first[H], first[2 * H], first[3 * H]};
}

template <class T>
__device__ void write_gates(T* first, int H, Quad<T> values) {
#pragma unroll
  for (int gate = 0; gate < 4; ++gate) first[gate * H] = values[gate];
}

template <class T, int R>
__global__ void __launch_bounds__(kRecurrentThreads<T>, 1) lstm_forward_kernel(LstmForward<T> p) {
  const int H = p.hidden_size;
  const Row row = own_row<R>(p, blockIdx.x);
  const Shared<T> s(shared_memory, H, R, blockDim.x);
  const State<T, R> h{s.state}, c{s.c};
  const Product<T, R> product(s.scratch, H, 4 * H);
  const auto recurrent = product.term(h, p.weight + p.inputs.size * 4 * H, H, s.recurrent);

  for_each_unit<R>(H, [&](int u) {
    h[u] = row.read(p.h0, H, u);
    c[u] = row.is_clamped ? T(NAN) : row.read(p.c0, H, u);
  });
  const auto outputs = row.forwards(p.outputs, H), cells = row.forwards(p.cells, H);
  const auto kept = row.forwards(p.gates, 4 * H);
  auto inputs = prefetcher<R>(row, H, [&](int t, int u) { return read_gates(&kept(t, u), H); });

  for (int t = 0; t < row.longest; ++t) {
    __syncthreads();
    product.compute(recurrent);
    __syncthreads();
    inputs.for_each_unit(t, [&](int u, Quad<T> projected) {
      Quad<T> sums = product.template results<4>(u, H);
#pragma unroll
      for (int gate = 0; gate < 4; ++gate) sums[gate] += projected[gate];
      const Gates<T> gates(sums);
      outputs(t, u) = h[u] = gates.advance(c[u]);
      cells(t, u) = c[u];
      write_gates(&kept(t, u), H, {gates.input, gates.forget, gates.candidate, gates.output});
    });
  }

  for_each_unit<R>(H, [&](int u) {
    if (!row.exists()) return;
    p.last_h[row.at(H, u)] = h[u];
    p.last_c[row.at(H, u)] = c[u];
  });
  clear_padding<R>(row, p.outputs, H);
}

template <class T, int R>
__global__ void __launch_bounds__(kRecurrentThreads<T>, 1) lstm_backward_kernel(LstmBackward<T> p) {
  const int H = p.hidden_size;
  const Row row = own_row<R>(p, blockIdx.x);
  const Shared<T> s(shared_memory, H, R, blockDim.x);
  const State<T, R> deltas{s.state}, grad_c{s.c};
  const Product<T, R> carried(s.scratch, 4 * H, H);
  const auto recurrent = carried.term(deltas, p.recurrent, 4 * H, s.recurrent);

  for_each_unit<R>(H, [&](int u) {
    grad_c[u] = row.read(p.grad_last_c, H, u);
    for (int gate = 0; gate < 4; ++gate) deltas[gate * H + u] = 0;
  });
  const auto gates = row.backwards(p.gates, 4 * H), cells = row.backwards(p.cells, H);
  const auto all_deltas = row.backwards(p.delta, 4 * H);
  const auto grad_outputs = row.backwards(p.grad_outputs);
  auto inputs = prefetcher<R>(row, H, [&](int step, int u) {
    const T before = step + 1 < row.length ? cells(step + 1, u) : row.read(p.c0, H, u);
    return Saved<T>{read_gates(&gates(step, u), H), cells(step, u), before, grad_outputs(step, u)};
  });

  // A row that has finished keeps its deltas, so its product remains the gradient at h0.
  for (int step = 0; step < row.longest; ++step) {
    inputs.for_each_unit(step, [&](int u, const Saved<T>& saved) {
      const T later = step == 0 ? row.read(p.grad_last_h, H, u) : carried.result(u);
      const Quad<T> delta = saved.deltas(later, grad_c[u]);
#pragma unroll
      for (int gate = 0; gate < 4; ++gate) deltas[gate * H + u] = delta[gate];
      write_gates(&all_deltas(step, u), H, delta);
    });
    __syncthreads();
    carried.compute(recurrent);
    __syncthreads();
  }

  for_each_unit<R>(H, [&](int u) {
    if (!row.exists()) return;
    p.grad_h0[row.at(H, u)] = carried.result(u);
    p.grad_c0[row.at(H, u)] = grad_c[u];
  });
  clear_padding<R>(row, p.delta, 4 * H);
}

template <class T>
Plan plan_lstm(const Limits& limits, Index batch, Index H) {
  const Index product_threads = larger(useful_threads(H, 4 * H), useful_threads(4 * H, H));
  return plan_blocks<T>(limits, batch, 1, product_threads, H, [&](int rows, Index threads) {
    return Shared<T>(nullptr, H, rows, threads).carver.bytes;
  });
}

}  // namespace

template <class T>
bool NarrowLstm<T>::fits(const Limits& limits, Index H) {
  return plan_lstm<T>(limits, 1, H).rows > 0;
}

template <class T>
void NarrowLstm<T>::run(const LstmForward<T>& p, int, const Limits& limits, Target target) {
  const Plan plan = plan_lstm<T>(limits, p.batch, p.hidden_size);
  launch(plan.rows == 1 ? lstm_forward_kernel<T, 1> : lstm_forward_kernel<T, kManyRows>,
         plan.grid(p.batch, 1), limits, target, p);
}

template <class T>
void NarrowLstm<T>::run(const LstmBackward<T>& p, int, const Limits& limits, Target target) {
  const Plan plan = plan_lstm<T>(limits, p.batch, p.hidden_size);
  launch(plan.rows == 1 ? lstm_backward_kernel<T, 1> : lstm_backward_kernel<T, kManyRows>,
         plan.grid(p.batch, 1), limits, target, p);
}

template struct NarrowLstm<float>;
template struct NarrowLstm<double>;

}  // namespace fastcl::cuda
