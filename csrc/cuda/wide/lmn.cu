// A wide LMN, folded into one product a step. Its state is (h[t], m[t-1]), and `folded` is
//
//   W_mh W_hm   W_mh W_mm   W_mh b_m        which gives the input of tanh for h[t+1],
//   W_hm        W_mm        b_m             and m[t].
//
// The backward pass multiplies by the transpose. So what it writes for a memory lacks the gradient
// that comes through the next h, which the caller adds for all steps at once.
//
// A linear memory would pile up the rounding of every step. So its owner keeps it in float32, and
// multiplies it by the diagonal of W_mm, and the state keeps both its halves in every type.
#include "cuda/wide/launch.cuh"

namespace fastcl::cuda {

template <class T>
struct LmnPass {
  using Value = T;
  using Tiles = LmnTiles;
  static constexpr int kGates = 1;
  static constexpr bool kSplitsState = true, kScatters = false;

  __host__ __device__ static int state_size(const LmnProblem<T>& p) {
    return p.hidden_size + p.memory_size;
  }

  __device__ LmnPass(const LmnProblem<T>& p, const Row& row, int unit)
      : row(row),
        is_hidden(unit < p.hidden_size),
        width(is_hidden ? p.hidden_size : p.memory_size),
        u(is_hidden ? unit : unit - p.hidden_size),
        weights(p.folded + unit * (state_size(p) + 1)),
        diagonal(row.exists() ? widened(weights[unit]) : 0) {}

  __device__ bool has_next(int step) const { return step + 1 < row.length; }

  const Row row;
  const bool is_hidden;
  const int width, u;  // among the hidden units, or among the memory's
  const T* const weights;
  const float diagonal;
  float memory = 0;
};

template <class T>
struct Pass<LmnForward<T>> : LmnPass<T> {
  using Base = LmnPass<T>;
  using Base::diagonal, Base::has_next, Base::is_hidden, Base::memory, Base::row, Base::u,
      Base::width;

  static Matrix<T> matrix(const LmnForward<T>& p) {
    return {p.folded, Base::state_size(p) + 1, 1, static_cast<int>(p.hidden_size)};
  }

  __device__ Pass(const LmnForward<T>& p, const Row& own, int unit) : Base(p, own, unit), p(p) {}

  // The caller has added W_mh m0 to the first step's input.
  __device__ float start() {
    bias = widened(this->weights[Base::state_size(p)]);
    const float poison = row.is_clamped ? NAN : 0;
    if (is_hidden) return activate(0, poison + widened(values(0, u)));
    return memory = poison + row.read(p.m0, width, u);
  }

  template <class Read>
  __device__ T inputs(int t, const Read& read) const {
    return read(&values(t + 1, u), is_hidden && has_next(t));
  }

  __device__ float advance(int t, Vector<float, 1> sums, T projected) {
    const float sum = sums[0] + bias;
    if (is_hidden) return has_next(t) ? activate(t + 1, sum + widened(projected)) : 0;
    memory = diagonal * memory + sum;
    store(values(t, u), memory);
    return memory;
  }

  __device__ float activate(int t, float input) const {
    const float h = tanh(input);
    store(values(t, u), h);
    return h;
  }

  __device__ void finish() const {
    if (!is_hidden) store(p.last[row.at(width, u)], memory);
    clear_unit_padding(row, is_hidden ? p.hidden : p.memory, width, u);
  }

  const LmnForward<T>& p;
  const Sequence<T> values = row.forwards(is_hidden ? p.hidden : p.memory, width);
  float bias = 0;
};

// Steps count back from each row's own end. The state is the gradient at the next step's tanh and
// at this step's memory.
template <class T>
struct Pass<LmnBackward<T>> : LmnPass<T> {
  using Base = LmnPass<T>;
  using Base::diagonal, Base::has_next, Base::is_hidden, Base::memory, Base::row, Base::u,
      Base::width;

  struct Inputs {
    T output, own_gradient;
  };

  static Matrix<T> matrix(const LmnBackward<T>& p) {
    return {p.folded, 1, Base::state_size(p) + 1, static_cast<int>(p.hidden_size)};
  }

  __device__ Pass(const LmnBackward<T>& p, const Row& own, int unit) : Base(p, own, unit), p(p) {}

  __device__ float start() {
    if (is_hidden) return 0;
    memory = row.read(p.grad_last, width, u) + widened(incoming(0, u));
    store(deltas(0, u), memory);
    return memory;
  }

  // A step gives the gradient at the memory of the next. For the last step, that memory is m0.
  template <class Read>
  __device__ Inputs inputs(int step, const Read& read) const {
    return {read(&row.backwards(p.hidden, width)(step, u), is_hidden),
            read(incoming.address(step + !is_hidden, u),
                 incoming.first && (is_hidden || has_next(step)))};
  }

  __device__ float advance(int step, Vector<float, 1> sums, const Inputs& in) {
    const float sum = sums[0] + widened(in.own_gradient);
    if (is_hidden) {
      const float h = widened(in.output), delta = sum * (1 - h * h);
      store(deltas(step, u), delta);
      return delta;
    }
    memory = diagonal * memory + sum;
    if (has_next(step)) store(deltas(step + 1, u), memory);
    return memory;
  }

  __device__ void finish() const {
    if (!is_hidden) store(p.grad_m0[row.at(width, u)], memory);
    clear_unit_padding(row, is_hidden ? p.delta_hidden : p.delta_memory, width, u);
  }

  const LmnBackward<T>& p;
  const Gradients<T> incoming =
      is_hidden ? row.backwards(p.grad_hidden) : row.backwards(p.grad_memory);
  const Sequence<T> deltas = row.backwards(is_hidden ? p.delta_hidden : p.delta_memory, width);
};

template struct Wide<LmnForward<float>>;
template struct Wide<LmnForward<Float16>>;
template struct Wide<LmnForward<BFloat16>>;
template struct Wide<LmnBackward<float>>;
template struct Wide<LmnBackward<Float16>>;
template struct Wide<LmnBackward<BFloat16>>;

}  // namespace fastcl::cuda
