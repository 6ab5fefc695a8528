// Reconstruction errors of LSTM autoencoders. A block is one autoencoder on a tile of the batch.
#include "cuda/lstm_cell.cuh"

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
  return larger((D + H + 1) * 4 * H, (H + 1) * (4 * H + D));
}

template <class T>
struct Shared {
  __host__ __device__ Shared(unsigned char* base, Index D, Index H, int rows, bool is_resident,
                             Index threads)
      : carver(base),
        lengths(carver.take<Index>(rows)),
        squares(carver, rows, D),
        x(carver, rows, D),
        h(carver, rows, H),
        c(carver, rows, H),
        scratch(carver.take<T>(rows * larger(larger(4 * H, D), threads))),
        weights(carver.take<T>(is_resident ? weight_count(D, H) : 0)) {}

  Carver carver;
  Index* lengths;
  State<double> squares;
  State<T> x, h, c;
  T *scratch, *weights;
};

// Advances the rows that still run at `step`. The others keep their state.
template <class T, int R>
__device__ __forceinline__ void lstm_cell(const Shared<T>& s, const BlockRows<R>& rows, Index step,
                                          const Product<T, R>& gates, const T* bias) {
  const int H = s.h.width;
  for_each_unit<R>(H, [&](int r, int u) {
    if (step >= rows.length[r]) return;
    const auto gate = [&](int block) { return gates(r, block * H + u) + bias[block * H + u]; };
    s.h(r, u) = Gates<T>(gate).advance(s.c(r, u));
  });
}

template <class T, int R, bool kResident>
__global__ void __launch_bounds__(kRecurrentThreads, 1)
    score_kernel(__grid_constant__ const ScoringLaunch<T> launch) {
  const Scoring<T>& p = launch.problem;
  const Index index = blockIdx.x / launch.tiles;
  const Autoencoder<T>& autoencoder = launch.autoencoders[index];
  const int D = p.input_size, H = autoencoder.hidden_size;
  const Shared<T> s(shared_memory, D, H, R, kResident, blockDim.x);
  const BlockRows<R> rows(blockIdx.x % launch.tiles, p.batch, p.steps, p.lengths, s.lengths);
  const Product<T, R> gates(s.scratch, 4 * H, H), output(s.scratch, D, H);
  const auto load_input = [&](Index t) {
    for_each_unit<R>(
        D, [&](int r, int u) { s.x(r, u) = t < rows.length[r] ? p.x[rows.at(r, t, D, u)] : 0; });
  };

  // Encode.
  const T* encoder = stage<kResident>(autoencoder.encoder, (D + H + 1) * 4 * H, s.weights);
  for_each_unit<R>(H, [&](int r, int u) { s.h(r, u) = s.c(r, u) = 0; });
  load_input(0);
  __syncthreads();
  for (Index t = 0; t < rows.longest; ++t) {
    gates.compute(Term<T>{s.x, encoder}, Term<T>{s.h, encoder + D * 4 * H});
    __syncthreads();
    load_input(t + 1);
    lstm_cell(s, rows, t, gates, encoder + (D + H) * 4 * H);
    __syncthreads();
  }

  // Decode, adding up each feature's error as it appears.
  const T* decoder = stage<kResident>(autoencoder.decoder, (H + 1) * 4 * H, s.weights);
  const T* readout = stage<kResident>(autoencoder.readout, (H + 1) * D,
                                      s.weights + (kResident ? (H + 1) * 4 * H : 0));
  for_each_unit<R>(D, [&](int r, int u) { s.squares(r, u) = 0; });
  __syncthreads();
  for (Index t = 0; t < rows.longest; ++t) {
    gates.compute(Term<T>{s.h, decoder});
    __syncthreads();
    load_input(t);
    lstm_cell(s, rows, t, gates, decoder + H * 4 * H);
    __syncthreads();
    output.compute(Term<T>{s.h, readout});
    __syncthreads();
    for_each_unit<R>(D, [&](int r, int u) {
      const T difference = output(r, u) + readout[H * D + u] - s.x(r, u);
      if (t < rows.length[r]) s.squares(r, u) += difference * difference;
    });
    __syncthreads();
  }

  for_each_unit<R>(1, [&](int r, int) {
    if (!rows.exists(r)) return;
    double total = rows.is_clamped(r) ? NAN : 0;
    for (int u = 0; u < D; ++u) total += s.squares(r, u);
    p.errors[(rows.first + r) * p.count + index] = static_cast<T>(total / (rows.length[r] * D));
  });
}

template <class T>
Plan plan_scoring(const Limits& limits, Index batch, Index count, Index D, Index H) {
  return plan_blocks(limits, batch, count, weight_count(D, H),
                     [&](int rows, bool is_resident, Index threads) {
                       return Shared<T>(nullptr, D, H, rows, is_resident, threads).carver.bytes;
                     });
}

}  // namespace

template <class T>
bool score_serves(int device, Index D, Index widest) {
  const Limits limits(device);
  return plan_scoring<T>(limits, 1, 1, D, widest).rows > 0 &&
         can_stream(limits, weight_count(D, widest) * sizeof(T));
}

template <class T>
void run(const Scoring<T>& p, Target target) {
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
    launch(FASTCL_VARIANT(score_kernel, plan), grid, limits, target, part);
  }
}

template bool score_serves<float>(int, Index, Index);
template bool score_serves<double>(int, Index, Index);
template void run(const Scoring<float>&, Target);
template void run(const Scoring<double>&, Target);

}  // namespace fastcl::cuda
