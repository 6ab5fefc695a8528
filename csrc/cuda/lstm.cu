// An LSTM layer for training: one launch for the whole time loop. Its cell is the one that scoring
// uses. A thread keeps the same units throughout, so only h and the deltas cross between threads.
#include "cuda/lstm_cell.cuh"

namespace fastcl::cuda {
namespace {

// Forward, `state` is h. Backward, it is the four gates' deltas, and `c` is the gradient at c.
template <class T>
struct Shared {
  __host__ __device__ Shared(unsigned char* base, Index H, int rows, bool is_resident,
                             Index threads)
      : carver(base),
        lengths(carver.take<Index>(rows)),
        state(carver, rows, 4 * H),
        c(carver, rows, H),
        scratch(carver.take<T>(rows * larger(4 * H, threads))),
        recurrent(carver.take<T>(is_resident ? 4 * H * H : 0)) {}

  Carver carver;
  Index* lengths;
  State<T> state, c;
  T *scratch, *recurrent;
};

template <class T, int R, bool kResident>
__global__ void __launch_bounds__(kRecurrentThreads, 1) lstm_forward_kernel(LstmForward<T> p) {
  const int H = p.hidden_size;
  const Shared<T> s(shared_memory, H, R, kResident, blockDim.x);
  const BlockRows<R> rows(blockIdx.x, p.batch, p.steps, p.lengths, s.lengths);
  const Product<T, R> sums(s.scratch, 4 * H, H);
  State<T> h = s.state;
  h.width = H;
  const T* recurrent = stage<kResident>(p.weight + p.inputs.size * 4 * H, 4 * H * H, s.recurrent);

  for_each_unit<R>(H, [&](int r, int u) {
    const Index at = (rows.first + r) * H + u;
    h(r, u) = p.h0 && rows.exists(r) ? p.h0[at] : 0;
    s.c(r, u) = rows.is_clamped(r) ? T(NAN) : p.c0 && rows.exists(r) ? p.c0[at] : 0;
  });
  __syncthreads();

  for (Index t = 0; t < rows.longest; ++t) {
    sums.compute(Term<T>{h, recurrent});
    __syncthreads();
    for_each_unit<R>(H, [&](int r, int u) {
      if (t >= rows.length[r]) return;
      T* kept = p.gates + rows.at(r, t, 4 * H, u);
      const Gates<T> gates([&](int block) { return sums(r, block * H + u) + kept[block * H]; });
      p.outputs[rows.at(r, t, H, u)] = h(r, u) = gates.advance(s.c(r, u));
      p.cells[rows.at(r, t, H, u)] = s.c(r, u);
      kept[0] = gates.input;
      kept[H] = gates.forget;
      kept[2 * H] = gates.candidate;
      kept[3 * H] = gates.output;
    });
    __syncthreads();
  }

  for_each_unit<R>(H, [&](int r, int u) {
    if (!rows.exists(r)) return;
    p.last_h[(rows.first + r) * H + u] = h(r, u);
    p.last_c[(rows.first + r) * H + u] = s.c(r, u);
  });
  clear_padding(rows, p.outputs, H);
}

template <class T, int R, bool kResident>
__global__ void __launch_bounds__(kRecurrentThreads, 1) lstm_backward_kernel(LstmBackward<T> p) {
  const int H = p.hidden_size;
  const Shared<T> s(shared_memory, H, R, kResident, blockDim.x);
  const BlockRows<R> rows(blockIdx.x, p.batch, p.steps, p.lengths, s.lengths);
  const Product<T, R> carried(s.scratch, H, 4 * H);
  const T* recurrent = stage<kResident>(p.recurrent, 4 * H * H, s.recurrent);
  const auto from = [&](const T* array, int r, int u) {
    return array && rows.exists(r) ? array[(rows.first + r) * H + u] : 0;
  };

  // A row has zero deltas until the loop reaches its last step.
  for_each_unit<R>(H, [&](int r, int u) {
    s.c(r, u) = from(p.grad_last_c, r, u);
    for (int block = 0; block < 4; ++block) s.state(r, block * H + u) = 0;
  });

  for (Index t = rows.longest - 1; t >= 0; --t) {
    for_each_unit<R>(H, [&](int r, int u) {
      if (t >= rows.length[r]) return;
      const Index at = rows.at(r, t, 4 * H, u);
      const T i = p.gates[at], f = p.gates[at + H], g = p.gates[at + 2 * H],
              o = p.gates[at + 3 * H];
      const T squashed = tanh(p.cells[rows.at(r, t, H, u)]);
      const T before = t > 0 ? p.cells[rows.at(r, t - 1, H, u)] : from(p.c0, r, u);
      const T later = t == rows.length[r] - 1 ? from(p.grad_last_h, r, u) : carried(r, u);
      const T at_h = later + gradient_at(p.grad_outputs, rows.first + r, t, u);
      const T at_c = s.c(r, u) + at_h * o * (1 - squashed * squashed);
      p.delta[at] = s.state(r, u) = at_c * g * i * (1 - i);
      p.delta[at + H] = s.state(r, H + u) = at_c * before * f * (1 - f);
      p.delta[at + 2 * H] = s.state(r, 2 * H + u) = at_c * i * (1 - g * g);
      p.delta[at + 3 * H] = s.state(r, 3 * H + u) = at_h * squashed * o * (1 - o);
      s.c(r, u) = at_c * f;
    });
    __syncthreads();
    carried.compute(Term<T>{s.state, recurrent});
    __syncthreads();
  }

  for_each_unit<R>(H, [&](int r, int u) {
    if (!rows.exists(r)) return;
    p.grad_h0[(rows.first + r) * H + u] = carried(r, u);
    p.grad_c0[(rows.first + r) * H + u] = s.c(r, u);
  });
  clear_padding(rows, p.delta, 4 * H);
}

template <class T>
Plan plan_lstm(const Limits& limits, Index batch, Index H) {
  return plan_blocks(limits, batch, 1, 4 * H * H, [&](int rows, bool is_resident, Index threads) {
    return Shared<T>(nullptr, H, rows, is_resident, threads).carver.bytes;
  });
}

}  // namespace

template <class T>
bool lstm_serves(int device, Index H) {
  const Limits limits(device);
  return plan_lstm<T>(limits, 1, H).rows > 0 && can_stream(limits, 4 * H * H * sizeof(T));
}

template <class T>
void run(const LstmForward<T>& p, Target target) {
  const Limits limits(target.device);
  const Plan plan = plan_lstm<T>(limits, p.batch, p.hidden_size);
  launch(FASTCL_VARIANT(lstm_forward_kernel, plan), plan.grid(p.batch, 1), limits, target, p);
}

template <class T>
void run(const LstmBackward<T>& p, Target target) {
  const Limits limits(target.device);
  const Plan plan = plan_lstm<T>(limits, p.batch, p.hidden_size);
  launch(FASTCL_VARIANT(lstm_backward_kernel, plan), plan.grid(p.batch, 1), limits, target, p);
}

template bool lstm_serves<float>(int, Index);
template bool lstm_serves<double>(int, Index);
template void run(const LstmForward<float>&, Target);
template void run(const LstmForward<double>&, Target);
template void run(const LstmBackward<float>&, Target);
template void run(const LstmBackward<double>&, Target);

}  // namespace fastcl::cuda
