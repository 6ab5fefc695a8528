// The LMN recurrence: one launch for the whole time loop. Blocks own batch rows, so no step needs
// a barrier beyond its block.
#include "cuda/recurrent.cuh"

namespace fastcl::cuda {
namespace {

// Both passes have one shape. With m and h as states, or as their gradients:
//   h = f(m * to_hidden),   m = m * to_memory + h * from_hidden + something.
template <class T>
struct Shared {
  __host__ __device__ Shared(unsigned char* base, Index H, Index M, int rows, bool is_resident,
                             Index threads)
      : carver(base),
        lengths(carver.take<Index>(rows)),
        h(carver, rows, H),
        m(carver, rows, M),
        scratch(carver.take<T>(rows * larger(larger(H, M), threads))),
        to_hidden(carver.take<T>(is_resident ? M * H : 0)),
        from_hidden(carver.take<T>(is_resident ? H * M : 0)),
        to_memory(carver.take<T>(is_resident ? M * M : 0)) {}

  Carver carver;
  Index* lengths;
  State<T> h, m;
  T *scratch, *to_hidden, *from_hidden, *to_memory;
};

// Computes a product, and calls `finish(r, unit, sum, fetch(r, unit))` for each of its values.
// A thread's first fetch is issued before the product, which hides the latency of global memory.
template <int R, class T, class Fetch, class Finish, class... Terms>
__device__ __forceinline__ void advance(const Product<T, R>& product, int width, const Fetch& fetch,
                                        const Finish& finish, const Terms&... terms) {
  const int first = threadIdx.x;
  decltype(fetch(0, 0)) early{};
  if (first < R * width) early = fetch(first / width, first % width);
  product.compute(terms...);
  __syncthreads();
  for_each_unit<R>(width, [&](int r, int unit) {
    finish(r, unit, product(r, unit), r * width + unit == first ? early : fetch(r, unit));
  });
  __syncthreads();
}

template <class T, int R, bool kResident>
__global__ void __launch_bounds__(kRecurrentThreads, 1) lmn_forward_kernel(LmnForward<T> p) {
  const int H = p.hidden_size, M = p.memory_size;
  const Shared<T> s(shared_memory, H, M, R, kResident, blockDim.x);
  const BlockRows<R> rows(blockIdx.x, p.batch, p.steps, p.lengths, s.lengths);
  const Product<T, R> into_hidden(s.scratch, H, M), into_memory(s.scratch, M, H + M);
  const Term<T> mh{s.m, stage<kResident>(p.w_mh, M * H, s.to_hidden)};
  const Term<T> hm{s.h, stage<kResident>(p.w_hm, H * M, s.from_hidden)};
  const Term<T> mm{s.m, stage<kResident>(p.w_mm, M * M, s.to_memory)};

  for_each_unit<R>(M, [&](int r, int u) {
    const T start = p.m0 && rows.exists(r) ? p.m0[(rows.first + r) * M + u] : 0;
    s.m(r, u) = rows.is_clamped(r) ? T(NAN) : start;
  });
  __syncthreads();

  // A finished row keeps its memory, which is `last`.
  for (Index t = 0; t < rows.longest; ++t) {
    const auto runs = [&](int r) { return t < rows.length[r]; };
    advance(
        into_hidden, H, [&](int r, int u) { return runs(r) ? p.hidden[rows.at(r, t, H, u)] : 0; },
        [&](int r, int u, T sum, T projected) {
          s.h(r, u) = tanh(sum + projected);
          if (runs(r)) p.hidden[rows.at(r, t, H, u)] = s.h(r, u);
        },
        mh);
    advance(
        into_memory, M, [&](int, int u) { return p.b_m ? p.b_m[u] : 0; },
        [&](int r, int u, T sum, T bias) {
          if (runs(r)) p.memory[rows.at(r, t, M, u)] = s.m(r, u) = sum + bias;
        },
        mm, hm);
  }

  for_each_unit<R>(M, [&](int r, int u) {
    if (rows.exists(r)) p.last[(rows.first + r) * M + u] = s.m(r, u);
  });
  clear_padding(rows, p.hidden, H);
  clear_padding(rows, p.memory, M);
}

template <class T>
struct TanhInputs {
  T output, own_gradient;
};

template <class T, int R, bool kResident>
__global__ void __launch_bounds__(kRecurrentThreads, 1) lmn_backward_kernel(LmnBackward<T> p) {
  const int H = p.hidden_size, M = p.memory_size;
  const Shared<T> s(shared_memory, H, M, R, kResident, blockDim.x);
  const BlockRows<R> rows(blockIdx.x, p.batch, p.steps, p.lengths, s.lengths);
  const Product<T, R> into_hidden(s.scratch, H, M), into_memory(s.scratch, M, H + M);
  const Term<T> hm{s.m, stage<kResident>(p.w_hm, M * H, s.to_hidden)};
  const Term<T> mh{s.h, stage<kResident>(p.w_mh, H * M, s.from_hidden)};
  const Term<T> mm{s.m, stage<kResident>(p.w_mm, M * M, s.to_memory)};

  // Each row starts from the gradient at its last step, and holds it until the loop gets there.
  for_each_unit<R>(M, [&](int r, int u) {
    s.m(r, u) = 0;
    if (!rows.exists(r)) return;
    const Index row = rows.first + r, t = rows.length[r] - 1;
    const T from_last = p.grad_last ? p.grad_last[row * M + u] : 0;
    p.delta_memory[rows.at(r, t, M, u)] = s.m(r, u) =
        from_last + gradient_at(p.grad_memory, row, t, u);
  });
  __syncthreads();

  for (Index t = rows.longest - 1; t >= 0; --t) {
    const auto runs = [&](int r) { return t < rows.length[r]; };
    advance(
        into_hidden, H,
        [&](int r, int u) -> TanhInputs<T> {
          if (!runs(r)) return {};
          return {p.hidden[rows.at(r, t, H, u)], gradient_at(p.grad_hidden, rows.first + r, t, u)};
        },
        [&](int r, int u, T sum, TanhInputs<T> h) {
          s.h(r, u) = (sum + h.own_gradient) * (1 - h.output * h.output);
          if (runs(r)) p.delta_hidden[rows.at(r, t, H, u)] = s.h(r, u);
        },
        hm);
    advance(
        into_memory, M,
        [&](int r, int u) {
          return runs(r) && t > 0 ? gradient_at(p.grad_memory, rows.first + r, t - 1, u) : 0;
        },
        [&](int r, int u, T sum, T own_gradient) {
          if (!runs(r)) return;
          T& target =
              t > 0 ? p.delta_memory[rows.at(r, t - 1, M, u)] : p.grad_m0[(rows.first + r) * M + u];
          target = s.m(r, u) = sum + own_gradient;
        },
        mm, mh);
  }

  clear_padding(rows, p.delta_hidden, H);
  clear_padding(rows, p.delta_memory, M);
}

template <class T>
Plan plan_lmn(const Limits& limits, Index batch, Index H, Index M) {
  return plan_blocks(limits, batch, 1, (H + M) * M, [&](int rows, bool is_resident, Index threads) {
    return Shared<T>(nullptr, H, M, rows, is_resident, threads).carver.bytes;
  });
}

}  // namespace

template <class T>
bool lmn_serves(int device, Index H, Index M) {
  const Limits limits(device);
  return plan_lmn<T>(limits, 1, H, M).rows > 0 && can_stream(limits, (2 * H + M) * M * sizeof(T));
}

template <class T>
void run(const LmnForward<T>& p, Target target) {
  const Limits limits(target.device);
  const Plan plan = plan_lmn<T>(limits, p.batch, p.hidden_size, p.memory_size);
  launch(FASTCL_VARIANT(lmn_forward_kernel, plan), plan.grid(p.batch, 1), limits, target, p);
}

template <class T>
void run(const LmnBackward<T>& p, Target target) {
  const Limits limits(target.device);
  const Plan plan = plan_lmn<T>(limits, p.batch, p.hidden_size, p.memory_size);
  launch(FASTCL_VARIANT(lmn_backward_kernel, plan), plan.grid(p.batch, 1), limits, target, p);
}

template bool lmn_serves<float>(int, Index, Index);
template bool lmn_serves<double>(int, Index, Index);
template void run(const LmnForward<float>&, Target);
template void run(const LmnForward<double>&, Target);
template void run(const LmnBackward<float>&, Target);
template void run(const LmnBackward<double>&, Target);

}  // namespace fastcl::cuda
