// What each kernel receives. Python has checked every size and allocated every array.
// Arrays are contiguous unless they are `Strided`. A pointer marked optional may be null.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__CUDACC__)
#define FASTCL_HOST_DEVICE __host__ __device__
#else
#define FASTCL_HOST_DEVICE
#endif

// A function that is always inlined leaves no symbol for another instruction set to pick up.
#define FASTCL_INLINE inline __attribute__((always_inline))

namespace fastcl {

using Index = std::int64_t;

// The half precisions, which only the wide CUDA kernels take.
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

// The type of the state that a layer takes in and hands on, and of that state's gradient. Rounded
// to half precision between calls, it would make a sequence depend on where it was cut.
template <class T>
using Carried = std::conditional_t<sizeof(T) == 2, float, T>;

// An optional [B, T, width] array with strides in elements. Autograd often sends stride 0.
template <class T>
struct Strided {
  const T* data;
  Index row_stride, step_stride, unit_stride;
};

// The CPU projects inputs a few steps at a time, which skips padding and a trip through memory. On
// CUDA, one product before the launch does it, and the kernel never reads them.
template <class T>
struct Inputs {
  const T* data;  // [B, T, D]
  Index size;
};

template <class T>
struct LmnProblem {
  Index batch, steps, hidden_size, memory_size;
  const Index* lengths;  // [B], optional
  const T* w_mh;         // [H, M]
  const T* w_hm;         // [M, H]
  const T* w_mm;         // [M, M]
  // The wide CUDA kernel reads these, and no other weight. See cuda/wide/lmn.cu.
  const T* folded = nullptr;  // [H + M, H + M + 1]
  void* workspace = nullptr;
  bool in_bfloat16 = false;  // on a CPU, every product but that of w_mm
};

template <class T>
struct LmnForward : LmnProblem<T> {
  Inputs<T> inputs;
  const T* w_xh;         // [H, D]
  const T* b_h;          // [H], optional
  const T* b_m;          // [M], optional
  const Carried<T>* m0;  // [B, M], optional
  T* hidden;             // [B, T, H]; on CUDA it holds W_xh x + b_h on entry
  T* memory;             // [B, T, M]
  Carried<T>* last;      // [B, M]
};

template <class T>
struct LmnBackward : LmnProblem<T> {
  const T* hidden;  // [B, T, H]
  Strided<T> grad_memory, grad_hidden;
  const Carried<T>* grad_last;  // [B, M], optional
  T* delta_hidden;              // [B, T, H]: the gradient at tanh's input
  T* delta_memory;              // [B, T, M]: the whole gradient at each memory state
  Carried<T>* grad_m0;          // [B, M]
};

// An LSTM's matrix has the input's rows, the recurrent rows, then the bias. Its columns are the
// input, forget, cell and output gates, H each.
template <class T>
struct LstmProblem {
  Index batch, steps, hidden_size;
  const Index* lengths;       // [B], optional
  const Carried<T>* c0;       // [B, H], optional
  void* workspace = nullptr;  // for the wide CUDA kernel
  bool in_bfloat16 = false;   // on a CPU, the products
};

template <class T>
struct LstmForward : LstmProblem<T> {
  Inputs<T> inputs;
  const T* weight;       // [D + H + 1, 4H]
  const Carried<T>* h0;  // [B, H], optional
  T* outputs;            // [B, T, H]
  Carried<T>* last_h;    // [B, H]
  Carried<T>* last_c;    // [B, H]
  // For the backward pass, and left unwritten past each end. The CPU can do without both, and
  // the wide CUDA kernel keeps neither if `cells` is null.
  T* gates;  // [B, T, 4H], activated; on CUDA it holds the projected input and bias on entry
  T* cells;  // [B, T, H]
};

template <class T>
struct LstmBackward : LstmProblem<T> {
  const T* recurrent;  // [H, 4H]; on CUDA, transposed
  const T* gates;
  const T* cells;
  Strided<T> grad_outputs;
  const Carried<T>* grad_last_h;  // [B, H], optional
  const Carried<T>* grad_last_c;  // [B, H], optional
  T* delta;                       // [B, T, 4H]: the gradient at each gate's input
  Carried<T>* grad_h0;            // [B, H]
  Carried<T>* grad_c0;            // [B, H]
};

// What a layer multiplied by one weight matrix, and where that matrix's gradient goes.
template <class T>
struct Factor {
  const T* data;  // [B, T, size]
  Index size;
  bool is_previous;  // Each step read the values of the step before, and the first read `start`.
  const T* start;    // [B, size], optional
  T* gradient;       // [size, width], by these strides, of which one is 1
  Index input_stride, output_stride;
};

// Sums of outer products over the real steps. The CPU alone has this kernel.
template <class T>
struct WeightGradients {
  Index batch, steps, width;
  const Index* lengths;  // [B], optional
  const T* delta;        // [B, T, width]
  Factor<T> factors[2];
  T* bias_gradient;  // [width]
  bool in_bfloat16 = false;
};

// Filters come in groups that share a dilation and a window. The CPU alone has this kernel.
constexpr Index kGroup = 16, kTaps = 9, kThresholds = 4;

template <class T>
struct Convolution {
  Index batch, steps, channels, filters;
  const Index* lengths;    // [B]
  const Index* dilations;  // [filters / kGroup]
  const Index* windows;    // the same, of the moving averages
  const T* x;              // [B, T, D]
  // A column for each filter. Its rows are the mix of channels, the taps, the slack, and then the
  // slopes and the offsets of the thresholds.
  const T* weight;
  T* pooled;  // [B, 2, kThresholds, filters]
};

constexpr Index kRivals = 8, kLevels = 3;      // the filters of a contest, and each one's levels
constexpr Index kDifferences = 1, kTrims = 2;  // the bits of a group's kind
constexpr double kSteepness = 50, kLeastSize = 1e-6;

// CPU only.
template <class T>
struct Contests {
  Index batch, steps, channels, contests;
  const Index* lengths;    // [B]
  const Index* dilations;  // [contests / kGroup]
  const Index* kinds;      // the same
  const T* x;              // [B, T, D]
  // A column for each contest. Its rows are the mix of channels, all taps, and all levels.
  const T* weight;
  T* pooled;  // [B, kLevels + 2, kRivals, contests]
};

constexpr Index kSummaryRows = 12, kSpreadRows = 9, kMostTerms = 16;
constexpr float kUnderRoot = 1e-3f;

// The weights of `Convolution` or of `Contests`.
struct Filters {
  Index count;
  const Index* dilations;
  const Index* settings;  // the windows, or the kinds
  const float* weight;
};

struct Waves {
  Index count;
  const float* weight;   // [inputs, count]
  const float* heights;  // [count]
};

// The parts are those of fastcl/analytic/features/sequences.py. CPU only.
template <class T>
struct Columns {
  Index batch, steps, channels, width;
  Index terms, plain_width;  // of the outline, and of the last columns
  Filters contests, slopes, patterns;
  Waves outline, levels;
  const float *directions, *runs;  // of the levels, [D, levels.count]
  const Index* lengths;            // [B]
  const T* x;                      // [B, T, D]
  float* columns;                  // [B, width]
  T* plain;                        // [B, plain_width]: the last columns, with all of their digits
};

// With `incoming`, this is the backward pass, and `result` is the gradient of x. CPU only.
template <class T>
struct Kaf {
  Index outer, units, inner, points;
  double boundary;
  bool is_gaussian;   // or else softplus
  const T* x;         // [outer, units, inner]
  const T* alpha;     // [units, points]
  const T* incoming;  // like x, or null
  T* result;          // like x
  T* grad_alpha;      // like alpha
};

// result = base + scale * weight * (x - anchor). The last two may be null. CPU only.
template <class T>
struct Pull {
  Index size;
  const T *x, *anchor, *weight, *base;
  T* result;
};

// total += the sum over b of (left[b]' right[b])^2, entry by entry. CPU only.
template <class T>
struct SquaredProducts {
  Index batch, positions, rows, columns;
  const T* left;   // [B, positions, rows]
  const T* right;  // [B, positions, columns]
  T* total;        // [rows, columns]
};

// The encoder and decoder are LSTM matrices, and the readout has its bias as its last row too.
template <class T>
struct Autoencoder {
  const T* encoder;  // [D + H + 1, 4H]
  const T* decoder;  // [H + 1, 4H]
  const T* readout;  // [H + 1, D]
  Index hidden_size;
};

template <class T>
struct Scoring {
  Index batch, steps, input_size, count;
  const Index* lengths;                // [B], optional
  const T* x;                          // [B, T, D]
  const Autoencoder<T>* autoencoders;  // [N], always in host memory
  T* errors;                           // [B, N]
};

template <class T>
struct Projection {
  Index tasks, parameters;
  const T* grad;  // [P]
  const T* rows;  // [K, P]
  Index row_stride, column_stride;
  double margin, ridge;
  T* result;        // [P], and may be `grad`
  void* workspace;  // on CUDA only
  // If given, only the lower triangle of this [K + 1, K + 1] Gram matrix is written.
  double* gram = nullptr;
};

}  // namespace fastcl
