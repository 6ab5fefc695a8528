// Runs every variant of every kernel on arrays of exactly the right size, for the sanitizers.
// Values are checked from Python. Prints how many different kernels ran.
// `driver lmn.cu 40` runs only the kernels of that file, without the barrier on that line.
#include <cuda_runtime.h>

#include <cstdio>
#include <deque>
#include <random>
#include <set>

#include "cuda/table.h"

using namespace fastcl;

namespace {

template <class T>
class Arrays {
 public:
  // Each array starts one value past an aligned address.
  T* operator()(Index count) {
    std::vector<T>& array = arrays_.emplace_back(1 + count);
    if constexpr (std::is_floating_point_v<T>) {
      for (T& value : array) value = std::uniform_real_distribution<T>(-0.2, 0.2)(random_);
    }
    return array.data() + 1;
  }

 private:
  std::minstd_rand random_;
  std::deque<std::vector<T>> arrays_;
};

constexpr Index kSteps = 3;

// Ragged, with one length too long and one too short.
std::vector<Index> lengths_for(Index batch) {
  const Index pattern[] = {kSteps, 1, 99, 2, -1, kSteps};
  std::vector<Index> lengths(batch);
  for (Index b = 0; b < batch; ++b) lengths[b] = pattern[b % 6];
  return lengths;
}

constexpr cuda::Target kTarget{emulator::kSmall, 0};

// Takes the table's kernel.
struct Chosen {
  template <class Problem>
  void operator()(const Problem& problem, Index) const {
    cuda::run(problem, kTarget);
  }
};

// Takes the wide kernel of this width, on a state so small that few of its blocks run.
struct Forced {
  template <class Problem>
  void operator()(Problem problem, Index state_size) const {
    const cuda::Limits limits(kTarget.device);
    const cuda::Choice choice = cuda::Wide<Problem>::choose(limits, state_size, width);
    std::vector<uint4> workspace(choice.workspace_bytes / sizeof(uint4));
    problem.workspace = workspace.data();
    cuda::Wide<Problem>::run(problem, width, limits, kTarget);
  }

  int width;
};

template <class T, class Run = Chosen>
void run_lmn(Index B, Index H, Index M, Run run = {}) {
  Arrays<T> make;
  Arrays<Carried<T>> make_state;
  const std::vector<Index> lengths = lengths_for(B);
  const LmnProblem<T> problem{B,           kSteps,         H,
                              M,           lengths.data(), make(H * M),
                              make(H * M), make(M * M),    make((H + M) * (H + M + 1))};
  const auto steps_of = [&](Index width) { return make(B * kSteps * width); };
  const auto gradient = [&](Index width) {
    return Strided<T>{steps_of(width), kSteps * width, width, 1};
  };
  run(LmnForward<T>{problem,
                    {},
                    nullptr,
                    nullptr,
                    make(M),
                    make_state(B * M),
                    steps_of(H),
                    steps_of(M),
                    make_state(B * M)},
      H + M);
  run(LmnBackward<T>{problem, steps_of(H), gradient(M), gradient(H), make_state(B * M), steps_of(H),
                     steps_of(M), make_state(B * M)},
      H + M);
}

template <class T, class Run = Chosen>
void run_lstm(Index B, Index H, Run run = {}) {
  Arrays<T> make;
  Arrays<Carried<T>> make_state;
  const std::vector<Index> lengths = lengths_for(B);
  const LstmProblem<T> problem{B, kSteps, H, lengths.data(), make_state(B * H)};
  const auto steps_of = [&](Index width) { return make(B * kSteps * width); };
  run(LstmForward<T>{problem,
                     {nullptr, 2},
                     make((H + 3) * 4 * H),
                     make_state(B * H),
                     steps_of(H),
                     make_state(B * H),
                     make_state(B * H),
                     steps_of(4 * H),
                     steps_of(H)},
      H);
  run(LstmBackward<T>{problem,
                      make(4 * H * H),
                      steps_of(4 * H),
                      steps_of(H),
                      {steps_of(H), kSteps * H, H, 1},
                      make_state(B * H),
                      make_state(B * H),
                      steps_of(4 * H),
                      make_state(B * H),
                      make_state(B * H)},
      H);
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
      kTarget);
}

template <class T>
void run_projection(int device, Index K, Index P) {
  Arrays<T> make;
  std::vector<double> workspace(cuda::project_workspace_bytes(device, K, P) / sizeof(double));
  cuda::run(Projection<T>{K, P, make(P), make(K * P), P, 1, 0, 0, make(P), workspace.data()},
            cuda::Target{device, 0});
}

template <class T>
void run_all(const std::string& file) {
  const auto wants = [&](const char* name) { return file.empty() || file == name; };
  if (wants("lmn.cu")) {
    run_lmn<T>(2, 19, 32);  // in registers
    run_lmn<T>(1, 64, 33);
    if (sizeof(T) == 4) run_lmn<T>(1, 127, 128);
  }
  for (const Index batch : {1, 6}) {  // in shared memory
    if (wants("lmn.cu")) run_lmn<T>(batch, 130, 3);
    if (wants("lstm.cu")) run_lstm<T>(batch, 17);
    if (wants("scoring.cu")) run_scoring<T>(batch, 5, 17);
  }
  if (wants("scoring.cu")) run_scoring<T>(1, 1027, 2);  // more quads than threads
  if (wants("projection.cu")) {
    run_projection<T>(emulator::kSmall, 6, 1500);  // several chunks per block, and split tiles
    run_projection<T>(emulator::kSmall, 1, 40);
    run_projection<T>(emulator::kTiny, 19, 12);  // dependent rows; the solver in global memory
  }
}

template <class T, class... Lstm, class... Lmn>
void run_wide(cuda::Tiles<Lstm...>, cuda::Tiles<Lmn...>) {
  (run_lstm<T>(3, Lstm::kUnits + 1, Forced{Lstm::kWidth}), ...);
  (run_lmn<T>(3, Lmn::kUnits - 2, 5, Forced{Lmn::kWidth}), ...);
}

}  // namespace

int main(int count, char** arguments) {
  const std::string file = count == 3 ? arguments[1] : "";
  if (count == 3) emulator::remove_barrier(file, std::stoi(arguments[2]));
  run_all<float>(file);
  run_all<double>(file);
  if (file.empty() || file == "kernels.cuh") {
    emulator::skip_products();
    run_lstm<float>(9, 33, Forced{128});  // two groups, of which one has a single row
    run_wide<float>(cuda::LstmTiles<float>{}, cuda::LmnTiles{});
    run_wide<Float16>(cuda::LstmTiles<Float16>{}, cuda::LmnTiles{});
    run_wide<BFloat16>(cuda::LstmTiles<BFloat16>{}, cuda::LmnTiles{});
  }
  std::set<std::uintptr_t> kernels;
  for (const emulator::Launch& launch : emulator::take_launches()) kernels.insert(launch.kernel);
  std::printf("%zu\n", kernels.size());
}
