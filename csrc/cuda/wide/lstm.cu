// A wide LSTM. A thread keeps its c in float32, whatever the type of the arrays.
#include "cuda/lstm_cell.cuh"
#include "cuda/wide/launch.cuh"

namespace fastcl::cuda {

template <class T>
struct LstmPass {
  using Value = T;
  using Tiles = LstmTiles<T>;
  static constexpr int kGates = 4;
  static constexpr bool kSplitsState = kHalves<T> == 2;

  __host__ __device__ static int state_size(const LstmProblem<T>& p) { return p.hidden_size; }
};

template <class T>
struct Pass<LstmForward<T>> : LstmPass<T> {
  static constexpr bool kScatters = false;

  static Matrix<T> matrix(const LstmForward<T>& p) {
    const int H = p.hidden_size;
    return {p.weight + p.inputs.size * 4 * H, 1, 4 * H, H};
  }

  __device__ Pass(const LstmForward<T>& p, const Row& row, int unit) : p(p), row(row), u(unit) {}

  __device__ float start() {
    c = row.is_clamped ? NAN : row.read(p.c0, H, u);
    return row.read(p.h0, H, u);
  }

  template <class Read>
  __device__ Quad<T> inputs(int t, const Read& read) const {
    const T* first = &row.forwards(p.gates, 4 * H)(t, u);
    return {read(first, true), read(first + H, true), read(first + 2 * H, true),
            read(first + 3 * H, true)};
  }

  __device__ float advance(int t, Quad<float> sums, const Quad<T>& projected) {
#pragma unroll
    for (int gate = 0; gate < 4; ++gate) sums[gate] += widened(projected[gate]);
    const Gates<float> gates(sums);
    h = gates.advance(c);
    store(row.forwards(p.outputs, H)(t, u), h);
    if (p.cells) {
      store(row.forwards(p.cells, H)(t, u), c);
      T* kept = &row.forwards(p.gates, 4 * H)(t, u);
      store(kept[0], gates.input);
      store(kept[H], gates.forget);
      store(kept[2 * H], gates.candidate);
      store(kept[3 * H], gates.output);
    }
    return h;
  }

  __device__ void finish() const {
    store(p.last_h[row.at(H, u)], h);
    store(p.last_c[row.at(H, u)], c);
    clear_unit_padding(row, p.outputs, H, u);
  }

  const LstmForward<T>& p;
  const Row row;
  const int u, H = p.hidden_size;
  float h = 0, c = 0;
};

template <class T>
struct Pass<LstmBackward<T>> : LstmPass<T> {
  static constexpr bool kScatters = true;

  struct Inputs {
    T gates[4], cell, cell_before, grad_output;
  };

  static Matrix<T> matrix(const LstmBackward<T>& p) {
    const int H = p.hidden_size;
    return {p.recurrent, H, 1, H};
  }

  __device__ Pass(const LstmBackward<T>& p, const Row& row, int unit) : p(p), row(row), u(unit) {}

  __device__ float start() {
    grad_c = row.read(p.grad_last_c, H, u);
    return row.read(p.grad_last_h, H, u);
  }

  // Of the sequence. Steps count back from its end.
  __device__ bool is_first(int step) const { return step + 1 == row.length; }

  template <class Read>
  __device__ Inputs inputs(int step, const Read& read) const {
    const T* gates = &row.backwards(p.gates, 4 * H)(step, u);
    const T* cell = &row.backwards(p.cells, H)(step, u);
    return {{read(gates, true), read(gates + H, true), read(gates + 2 * H, true),
             read(gates + 3 * H, true)},
            read(cell, true),
            read(cell - H, !is_first(step)),
            read(row.backwards(p.grad_outputs).address(step, u), p.grad_outputs.data)};
  }

  __device__ Quad<float> advance(int step, float later, const Inputs& in) {
    const Saved<float> saved{
        {widened(in.gates[0]), widened(in.gates[1]), widened(in.gates[2]), widened(in.gates[3])},
        widened(in.cell),
        is_first(step) ? row.read(p.c0, H, u) : widened(in.cell_before),
        widened(in.grad_output)};
    const Quad<float> deltas = saved.deltas(later, grad_c);
    T* kept = &row.backwards(p.delta, 4 * H)(step, u);
#pragma unroll
    for (int gate = 0; gate < 4; ++gate) store(kept[gate * H], deltas[gate]);
    return deltas;
  }

  __device__ void finish(float grad_h) const {
    store(p.grad_h0[row.at(H, u)], grad_h);
    store(p.grad_c0[row.at(H, u)], grad_c);
#pragma unroll 1
    for (int gate = 0; gate < 4; ++gate) clear_unit_padding(row, p.delta, 4 * H, gate * H + u);
  }

  const LstmBackward<T>& p;
  const Row row;
  const int u, H = p.hidden_size;
  float grad_c = 0;
};

template struct Wide<LstmForward<float>>;
template struct Wide<LstmForward<Float16>>;
template struct Wide<LstmForward<BFloat16>>;
template struct Wide<LstmBackward<float>>;
template struct Wide<LstmBackward<Float16>>;
template struct Wide<LstmBackward<BFloat16>>;

}  // namespace fastcl::cuda
