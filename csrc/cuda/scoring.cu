// Reconstruction errors of LSTM autoencoders. A block is one autoencoder on a tile of the batch.
#include "cuda/lstm_cell.cuh"
#include "cuda/plan.cuh"
#include "cuda/product.cuh"
#include "cuda/table.h"

namespace fastcl::cuda {
namespace {

// The list of autoencoders travels as a kernel argument, since a copy to the device would read
// host memory that is gone when a captured graph replays. A longer list takes more launches.
constexpr int kAutoencodersPerLaunch = 120;

template <class T>
struct ScoringLaunch {
  Scoring<T> problem;  // `errors` starts at the first column of this launch
  Index tiles;
  Autoencoder<T> autoencoders[kAutoencodersPerLaunch];
};
static_assert(sizeof(ScoringLaunch<double>) <= 4096, "the limit on a kernel's arguments");

// The encoder's weights make way for those of the decoder and readout.
__host__ __device__ constexpr Index weight_count(Index D, Index H) {
  return larger(resident_size(D + H + 1, 4 * H), resident_size(H + 1, 4 * H + D));
}

// `state` is x, then h, then a 1 for the bias: one unit for each row of the encoder.
template <class T>
struct Shared {
  __host__ __device__ Shared(unsigned char* base, Index D, Index H, int rows, Index threads)
      : carver(base),
        squares(carver.take<double>(rows * D)),
        state(carver.take<T>(rows * (D + H + 1))),
        c(carver.take<T>(rows * H)),
        gate_scratch(carver.take<T>(rows * scratch_size(4 * H, threads))),
        output_scratch(carver.take<T>(rows * scratch_size(D, threads))),
        weights(carver.take<T>(weight_count(D, H))) {}

  Carver carver;
  double* squares;
  T *state, *c, *gate_scratch, *output_scratch, *weights;
};

template <class T, int R>
__global__ void __launch_bounds__(kRecurrentThreads<T>, 1)
    score_kernel(__grid_constant__ const ScoringLaunch<T> launch) {
  const Scoring<T>& p = launch.problem;
  const Index index = blockIdx.x / launch.tiles;
  const Autoencoder<T>& autoencoder = launch.autoencoders[index];
  const int D = p.input_size, H = autoencoder.hidden_size, unit = threadIdx.x / R;
  const Row row = own_row<R>(p, blockIdx.x % launch.tiles);
  const Shared<T> s(shared_memory, D, H, R, blockDim.x);
  const State<T, R> x{s.state}, h{s.state + D * R}, c{s.c};
  const State<double, R> squares{s.squares};

  const Product<T, R> gates(s.gate_scratch, D + H + 1, 4 * H);
  const auto sequence = row.forwards(p.x, D);
  const auto advance_cell = [&](int t) {
    if (t >= row.length) return;  // A row that has finished keeps its state.
    for_each_unit<R>(
        H, [&](int u) { h[u] = Gates<T>(gates.template results<4>(u, H)).advance(c[u]); });
  };

  for_each_unit<R>(D, [&](int u) { squares[u] = x[u] = 0; });
  for_each_unit<R>(H, [&](int u) { h[u] = c[u] = 0; });
  if (unit == 0) h[H] = 1;

  // Encode.
  const auto encoder = gates.term(x, autoencoder.encoder, D + H + 1, s.weights);
  auto inputs = prefetcher<R>(row, D, sequence);
  for (int t = 0; t < row.longest; ++t) {
    inputs.for_each_unit(t, [&](int u, T value) { x[u] = value; });
    __syncthreads();
    gates.compute(encoder);
    __syncthreads();
    advance_cell(t);
  }

  // Decode. A step's output and the next step's gates both come from h, so they share barriers.
  const Product<T, R> output(s.output_scratch, H + 1, D);
  const auto decoder = gates.term(h, autoencoder.decoder, H + 1, s.weights);
  const auto readout = output.term(h, autoencoder.readout, H + 1, s.weights + (H + 1) * 4 * H);
  auto targets = prefetcher<R>(row, D, sequence);
  for (int t = -1; t < row.longest; ++t) {
    __syncthreads();
    if (t >= 0) output.compute(readout);
    if (t + 1 < row.longest) gates.compute(decoder);
    __syncthreads();
    advance_cell(t + 1);
    if (t >= 0) {
      targets.for_each_unit(t, [&](int u, T target) {
        const T difference = output.result(u) - target;
        squares[u] += difference * difference;
      });
    }
  }

  __syncthreads();
  if (unit > 0 || !row.exists()) return;
  double total = row.is_clamped ? NAN : 0;
  for (int u = 0; u < D; ++u) total += squares[u];
  p.errors[row.index * p.count + index] = static_cast<T>(total / (row.length * D));
}

template <class T>
Plan plan_scoring(const Limits& limits, Index batch, Index count, Index D, Index H) {
  const Index product_threads = larger(useful_threads(D + H + 1, 4 * H), useful_threads(H + 1, D));
  return plan_blocks<T>(limits, batch, count, product_threads, larger(D, H),
                        [&](int rows, Index threads) {
                          return Shared<T>(nullptr, D, H, rows, threads).carver.bytes;
                        });
}

}  // namespace

template <class T>
bool scoring_fits(const Limits& limits, Index D, Index widest) {
  return plan_scoring<T>(limits, 1, 1, D, widest).rows > 0;
}

template <class T>
void run(const Scoring<T>& p, Target target) {
  check_steps(p.steps);
  const Limits limits(target.device);
  for (Index first = 0; first < p.count; first += kAutoencodersPerLaunch) {
    const Index count = smaller(kAutoencodersPerLaunch, p.count - first);
    ScoringLaunch<T> part{p, 0, {}};
    part.problem.errors += p.batch > 0 ? first : 0;
    Index widest = 0;
    for (Index n = 0; n < count; ++n) {
      part.autoencoders[n] = p.autoencoders[first + n];
      widest = larger(widest, part.autoencoders[n].hidden_size);
    }

    const Plan plan = plan_scoring<T>(limits, p.batch, count, p.input_size, widest);
    const Grid grid = plan.grid(p.batch, count);
    part.tiles = grid.blocks / count;
    launch(plan.rows == 1 ? score_kernel<T, 1> : score_kernel<T, kManyRows>, grid, limits, target,
           part);
  }
}

template bool scoring_fits<float>(const Limits&, Index, Index);
template bool scoring_fits<double>(const Limits&, Index, Index);
template void run(const Scoring<float>&, Target);
template void run(const Scoring<double>&, Target);

}  // namespace fastcl::cuda
