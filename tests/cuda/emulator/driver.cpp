// Runs every variant of every kernel on arrays of exactly the right size, for the sanitizers.
// Values are checked from Python. Prints how many different kernels ran.
#include <cuda_runtime.h>

#include <cstdio>
#include <deque>
#include <random>
#include <set>

#include "cuda/kernels.h"

using namespace fastcl;

namespace {

template <class T>
class Arrays {
 public:
  T* operator()(Index count) {
    std::vector<T>& array = arrays_.emplace_back(count);
    for (T& value : array) value = std::normal_distribution<T>(0, 0.2)(random_);
    return array.data();
  }

 private:
  std::mt19937 random_;
  std::deque<std::vector<T>> arrays_;
};

constexpr Index kSteps = 3;

// Ragged, with one length too long and one too short.
std::vector<Index> lengths_for(Index batch) {
  const Index pattern[] = {kSteps, 1, 99, 2, -1, kSteps};
  return {pattern, pattern + batch};
}

template <class T>
void run_lmn(Index B, Index H, Index M) {
  Arrays<T> make;
  const std::vector<Index> lengths = lengths_for(B);
  const LmnProblem<T> problem{B,           kSteps,      H,          M, lengths.data(),
                              make(H * M), make(H * M), make(M * M)};
  const auto steps_of = [&](Index width) { return make(B * kSteps * width); };
  const auto gradient = [&](Index width) {
    return Strided<T>{steps_of(width), kSteps * width, width, 1};
  };
  const cuda::Target target{emulator::kSmall, 0};
  cuda::run(LmnForward<T>{problem,
                          {},
                          nullptr,
                          nullptr,
                          make(M),
                          make(B * M),
                          steps_of(H),
                          steps_of(M),
                          make(B * M)},
            target);
  cuda::run(LmnBackward<T>{problem, steps_of(H), gradient(M), gradient(H), make(B * M), steps_of(H),
                           steps_of(M), make(B * M)},
            target);
}

template <class T>
void run_lstm(Index B, Index H) {
  Arrays<T> make;
  const std::vector<Index> lengths = lengths_for(B);
  const LstmProblem<T> problem{B, kSteps, H, lengths.data(), make(B * H)};
  const auto steps_of = [&](Index width) { return make(B * kSteps * width); };
  const cuda::Target target{emulator::kSmall, 0};
  cuda::run(LstmForward<T>{problem,
                           {nullptr, 2},
                           make((H + 3) * 4 * H),
                           make(B * H),
                           steps_of(H),
                           make(B * H),
                           make(B * H),
                           steps_of(4 * H),
                           steps_of(H)},
            target);
  cuda::run(LstmBackward<T>{problem,
                            make(4 * H * H),
                            steps_of(4 * H),
                            steps_of(H),
                            {steps_of(H), kSteps * H, H, 1},
                            make(B * H),
                            make(B * H),
                            steps_of(4 * H),
                            make(B * H),
                            make(B * H)},
            target);
}

template <class T>
void run_scoring(Index B, Index D, Index widest) {
  Arrays<T> make;
  const std::vector<Index> lengths = lengths_for(B);
  std::vector<Autoencoder<T>> list;
  for (const Index H : {widest, Index{3}}) {
    list.push_back({make((D + H + 1) * 4 * H), make((H + 1) * 4 * H), make((H + 1) * D), H});
  }
  cuda::run(
      Scoring<T>{B, kSteps, D, 2, lengths.data(), make(B * kSteps * D), list.data(), make(2 * B)},
      cuda::Target{emulator::kSmall, 0});
}

template <class T>
void run_projection(int device, Index K, Index P) {
  Arrays<T> make;
  std::vector<double> workspace(cuda::project_workspace_bytes(device, K, P) / sizeof(double));
  cuda::run(Projection<T>{K, P, make(P), make(K * P), P, 1, 0, 0, make(P), workspace.data()},
            cuda::Target{device, 0});
}

template <class T>
void run_all() {
  for (const Index batch : {1, 6}) {
    run_lmn<T>(batch, 19, 21);   // resident
    run_lmn<T>(batch, 163, 37);  // streamed, and wider than the block
    run_lstm<T>(batch, 17);
    run_lstm<T>(batch, 45);
    run_scoring<T>(batch, 5, 17);
    run_scoring<T>(batch, 2, 43);
  }
  run_projection<T>(emulator::kSmall, 6, 1500);  // several chunks per block
  run_projection<T>(emulator::kTiny, 19, 12);    // dependent rows; the solver in global memory
}

}  // namespace

int main() {
  run_all<float>();
  run_all<double>();
  std::set<std::uintptr_t> kernels;
  for (const emulator::Launch& launch : emulator::take_launches()) kernels.insert(launch.kernel);
  std::printf("%zu\n", kernels.size());
}
