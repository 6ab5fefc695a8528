// A narrow LMN: one launch for the whole time loop. Blocks own batch rows, so no step needs a
// barrier beyond its block.
#include "cuda/lmn_pass.cuh"
#include "cuda/plan.cuh"
#include "cuda/product.cuh"
#include "cuda/register_matrix.cuh"
#include "cuda/table.h"

namespace fastcl::cuda {
namespace {

// A row that has finished keeps its memory, so this is the last one of each.
template <int R, class Pass, class T>
__device__ void finish(const Pass& pass, State<T, R> m) {
  for_each_unit<R>(pass.M, [&](int u) {
    if (pass.row.exists()) pass.last_memory()[pass.row.at(pass.M, u)] = m[u];
  });
  clear_padding<R>(pass.row, pass.all_hidden(), pass.H);
  clear_padding<R>(pass.row, pass.all_memory(), pass.M);
}

// One row, with H and M up to kWidth and the weights in registers.
template <class Pass, int kWidth>
__global__ void __launch_bounds__(register_threads(kWidth), 1)
    lmn_register_kernel(typename Pass::Problem p) {
  using T = typename Pass::Value;
  const int H = p.hidden_size, M = p.memory_size;
  const Pass pass{p, own_row<1>(p, blockIdx.x), H, M};
  T *h = reinterpret_cast<T*>(shared_memory), *m = h + kWidth;

  const int u = owns_output() ? team_output() : kWidth;
  if (u < kWidth) {
    h[u] = 0;
    m[u] = u < M ? pass.start(u) : 0;
  }
  // Both inputs are fetched together, a whole step early: waiting for one load waits for all.
  decltype(pass.hidden_input(0, 0)) next_hidden_input{};
  T next_memory_input{};
  const auto prefetch = [&](int step) {
    if (step < pass.row.length && u < H) next_hidden_input = pass.hidden_input(step, u);
    if (step < pass.row.length && u < M) next_memory_input = pass.memory_input(step, u);
  };
  prefetch(0);
  const RegisterMatrix<T, kWidth> to_hidden(pass.to_hidden(), M, H), to_memory(p.w_mm, M, M),
      from_hidden(pass.from_hidden(), H, M);
  __syncthreads();

  // Both products with m come before the first barrier, so m can be overwritten after it.
#pragma unroll 1
  for (int step = 0; step < pass.row.length; ++step) {
    const auto hidden_input = next_hidden_input;
    const T memory_input = next_memory_input;
    prefetch(step + 1);
    Quad<T> into_hidden{}, into_memory{};
    to_hidden.add(into_hidden, m);
    to_memory.add(into_memory, m);
    const T hidden_sum = total(into_hidden);
    if (u < H) h[u] = pass.hidden(step, u, hidden_sum, hidden_input);
    __syncthreads();
    from_hidden.add(into_memory, h);
    const T memory_sum = total(into_memory);
    if (u < M) m[u] = pass.memory(step, u, memory_sum, memory_input);
    __syncthreads();
  }
  finish(pass, State<T, 1>{m});
}

template <class T>
struct Shared {
  __host__ __device__ Shared(unsigned char* base, Index H, Index M, int rows, Index threads)
      : carver(base),
        h(carver.take<T>(rows * H)),
        m(carver.take<T>(rows * M)),
        scratch(carver.take<T>(rows * scratch_size(larger(H, M), threads))),
        to_hidden(carver.take<T>(resident_size(M, H))),
        from_hidden(carver.take<T>(resident_size(H, M))),
        to_memory(carver.take<T>(resident_size(M, M))) {}

  Carver carver;
  T *h, *m, *scratch, *to_hidden, *from_hidden, *to_memory;
};

// R rows, with the weights in shared memory.
template <class Pass, int R>
__global__ void __launch_bounds__(kRecurrentThreads<typename Pass::Value>, 1)
    lmn_kernel(typename Pass::Problem p) {
  using T = typename Pass::Value;
  const int H = p.hidden_size, M = p.memory_size;
  const Pass pass{p, own_row<R>(p, blockIdx.x), H, M};
  const Shared<T> s(shared_memory, H, M, R, blockDim.x);
  const State<T, R> h{s.h}, m{s.m};
  const Product<T, R> into_hidden(s.scratch, M, H), into_memory(s.scratch, H + M, M);
  const auto to_hidden = into_hidden.term(m, pass.to_hidden(), M, s.to_hidden);
  const auto from_hidden = into_memory.term(h, pass.from_hidden(), H, s.from_hidden);
  const auto to_memory = into_memory.term(m, p.w_mm, M, s.to_memory);

  for_each_unit<R>(H, [&](int u) { h[u] = 0; });
  for_each_unit<R>(M, [&](int u) { m[u] = pass.row.exists() ? pass.start(u) : 0; });
  auto hidden_inputs =
      prefetcher<R>(pass.row, H, [&](int step, int u) { return pass.hidden_input(step, u); });
  auto memory_inputs =
      prefetcher<R>(pass.row, M, [&](int step, int u) { return pass.memory_input(step, u); });

  for (int step = 0; step < pass.row.longest; ++step) {
    __syncthreads();
    into_hidden.compute(to_hidden);
    __syncthreads();
    hidden_inputs.for_each_unit(step, [&](int u, auto input) {
      h[u] = pass.hidden(step, u, into_hidden.result(u), input);
    });
    __syncthreads();
    into_memory.compute(to_memory, from_hidden);
    __syncthreads();
    memory_inputs.for_each_unit(step, [&](int u, auto input) {
      m[u] = pass.memory(step, u, into_memory.result(u), input);
    });
  }
  finish(pass, m);
}

template <class T>
Plan plan_lmn(const Limits& limits, Index batch, Index H, Index M) {
  const Index product_threads = larger(useful_threads(M, H), useful_threads(H + M, M));
  return plan_blocks<T>(limits, batch, 1, product_threads, larger(H, M),
                        [&](int rows, Index threads) {
                          return Shared<T>(nullptr, H, M, rows, threads).carver.bytes;
                        });
}

// `width` is that of a register kernel, or 0 for the one on shared memory.
template <class Pass, int kWidth = kNarrowestInRegisters>
void run_pass(const typename Pass::Problem& p, int width, const Limits& limits, Target target) {
  using T = typename Pass::Value;
  if constexpr (kWidth > kWidestInRegisters<T>) {
    const Plan plan = plan_lmn<T>(limits, p.batch, p.hidden_size, p.memory_size);
    launch(plan.rows == 1 ? lmn_kernel<Pass, 1> : lmn_kernel<Pass, kManyRows>,
           plan.grid(p.batch, 1), limits, target, p);
  } else if (width != kWidth) {
    run_pass<Pass, 2 * kWidth>(p, width, limits, target);
  } else {
    const Grid grid{p.batch, register_threads(kWidth), 2 * kWidth * sizeof(T)};
    launch(lmn_register_kernel<Pass, kWidth>, grid, limits, target, p);
  }
}

}  // namespace

template <class T>
bool NarrowLmn<T>::fits(const Limits& limits, Index H, Index M) {
  return plan_lmn<T>(limits, 1, H, M).rows > 0;
}

template <class T>
void NarrowLmn<T>::run(const LmnForward<T>& p, int width, const Limits& limits, Target target) {
  run_pass<ForwardPass<T>>(p, width, limits, target);
}

template <class T>
void NarrowLmn<T>::run(const LmnBackward<T>& p, int width, const Limits& limits, Target target) {
  run_pass<BackwardPass<T>>(p, width, limits, target);
}

template struct NarrowLmn<float>;
template struct NarrowLmn<double>;

}  // namespace fastcl::cuda
