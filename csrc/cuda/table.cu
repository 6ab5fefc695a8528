// Chooses the kernel of a recurrent op, from its sizes, its type and the GPU's resources. The first
// row that applies wins:
//
//   kernel      op                   where the weights fit                types
//   kRegisters  LMN                  one block's registers                float32, float64
//   kShared     LMN, LSTM, scoring   one block's shared memory            float32, float64
//   kWide       LMN, LSTM            the registers of resident blocks     float32, half precision
#include "cuda/register_matrix.cuh"
#include "cuda/table.h"

namespace fastcl::cuda {
namespace {

// The type in which a narrow kernel takes T.
template <class T>
using Widened = std::conditional_t<sizeof(T) == 2, float, T>;

template <template <class> class Forward, template <class> class Backward, class T>
Choice choose_wide(const Limits& limits, Index state_size) {
  if constexpr (std::is_same_v<T, double>) {
    return {};
  } else {
    const Choice forward = Wide<Forward<T>>::choose(limits, state_size, state_size);
    const Choice backward = Wide<Backward<T>>::choose(limits, state_size, state_size);
    if (forward.kernel != backward.kernel) return {};
    return {forward.kernel, forward.width,
            larger(forward.workspace_bytes, backward.workspace_bytes),
            larger(forward.rows_at_once, backward.rows_at_once)};
  }
}

template <template <class> class Narrow, template <class> class Problem, class T>
void run_choice(const Problem<T>& p, Choice choice, Target target) {
  check_steps(p.steps);
  const Limits limits(target.device);
  if (choice.kernel == Kernel::kWide) {
    if constexpr (sizeof(T) != 8) return Wide<Problem<T>>::run(p, choice.width, limits, target);
  } else if (choice.kernel != Kernel::kNone) {
    if constexpr (sizeof(T) != 2) return Narrow<T>::run(p, choice.width, limits, target);
  }
  throw std::runtime_error("no CUDA kernel serves these sizes");
}

}  // namespace

template <class T>
Choice choose_lmn(int device, Index H, Index M) {
  const Limits limits(device);
  for (int width = kNarrowestInRegisters; width <= kWidestInRegisters<Widened<T>>; width *= 2) {
    if (larger(H, M) <= width && register_threads(width) <= limits.threads) {
      return {Kernel::kRegisters, width};
    }
  }
  if (NarrowLmn<Widened<T>>::fits(limits, H, M)) return {Kernel::kShared};
  return choose_wide<LmnForward, LmnBackward, T>(limits, H + M);
}

template <class T>
Choice choose_lstm(int device, Index H) {
  const Limits limits(device);
  if (NarrowLstm<Widened<T>>::fits(limits, H)) return {Kernel::kShared};
  return choose_wide<LstmForward, LstmBackward, T>(limits, H);
}

// Where this has no kernel, the caller runs each encoder and decoder as an LSTM.
template <class T>
Choice choose_score(int device, Index D, Index widest) {
  return {scoring_fits<T>(Limits(device), D, widest) ? Kernel::kShared : Kernel::kNone};
}

template <class T>
void run(const LmnForward<T>& p, Target target) {
  run_choice<NarrowLmn>(p, choose_lmn<T>(target.device, p.hidden_size, p.memory_size), target);
}

template <class T>
void run(const LmnBackward<T>& p, Target target) {
  run_choice<NarrowLmn>(p, choose_lmn<T>(target.device, p.hidden_size, p.memory_size), target);
}

template <class T>
void run(const LstmForward<T>& p, Target target) {
  run_choice<NarrowLstm>(p, choose_lstm<T>(target.device, p.hidden_size), target);
}

template <class T>
void run(const LstmBackward<T>& p, Target target) {
  run_choice<NarrowLstm>(p, choose_lstm<T>(target.device, p.hidden_size), target);
}

#define FASTCL_RECURRENCES(T)                       \
  template Choice choose_lmn<T>(int, Index, Index); \
  template Choice choose_lstm<T>(int, Index);       \
  template void run(const LmnForward<T>&, Target);  \
  template void run(const LmnBackward<T>&, Target); \
  template void run(const LstmForward<T>&, Target); \
  template void run(const LstmBackward<T>&, Target);

FASTCL_RECURRENCES(float)
FASTCL_RECURRENCES(double)
FASTCL_RECURRENCES(Float16)
FASTCL_RECURRENCES(BFloat16)
template Choice choose_score<float>(int, Index, Index);
template Choice choose_score<double>(int, Index, Index);

}  // namespace fastcl::cuda
