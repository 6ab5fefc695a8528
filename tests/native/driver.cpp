// Runs every CPU kernel on fixed inputs. Prints the instruction set in use, then for each
// precision its name and its results.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <deque>
#include <thread>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/team.h"

namespace {

using namespace fastcl;

constexpr int kThreads = 3;

// Stands in for OpenMP's GOMP_parallel.
void in_parallel(void (*body)(void*), void* data, unsigned, unsigned) {
  std::vector<std::thread> threads;
  for (int i = 1; i < kThreads; ++i) threads.emplace_back(body, data);
  body(data);
  for (std::thread& thread : threads) thread.join();
}

// Starting threads is so slow that the kernels would take the machine for busy, unless told anew.
int threads() {
  cpu::use_openmp(reinterpret_cast<std::uintptr_t>(in_parallel));
  return kThreads;
}

template <class T>
class Arrays {
 public:
  const T* input(Index size, double scale = 1) {
    std::vector<T>& values = inputs_.emplace_back(size);
    for (T& value : values) {
      ++count_;
      value = T(scale * std::sin(count_ * count_ % 10007));
    }
    return values.data();
  }

  T* output(Index size) { return outputs_.emplace_back(size).data(); }

  void print() const {
    for (const std::vector<T>& values : outputs_) {
      for (T value : values) std::printf("%.17g ", double(value));
      std::puts("");
    }
  }

 private:
  std::deque<std::vector<T>> inputs_, outputs_;
  Index count_ = 0;
};

template <class T>
void run_recurrences(Arrays<T>& a, Index B, Index S, Index H, bool in_bfloat16) {
  const Index D = 3, M = H - 3;
  const Index lengths[] = {S, S / 2 + 1, 1, S, 2, S, S, S, 3};
  const double scale = 1 / std::sqrt(H);
  const cpu::Kernels<T> kernels = cpu::active_kernels<T>();
  const T* x = a.input(B * S * D);
  const Strided<T> incoming{a.input(B * S * H), S * H, H, 1};

  const LmnProblem<T> lmn{B,
                          S,
                          H,
                          M,
                          lengths,
                          a.input(H * M, scale),
                          a.input(M * H, scale),
                          a.input(M * M, scale / 2),
                          nullptr,
                          nullptr,
                          in_bfloat16};
  const LmnForward<T> forward{lmn,
                              {x, D},
                              a.input(H * D),
                              a.input(H),
                              a.input(M),
                              a.input(B * M),
                              a.output(B * S * H),
                              a.output(B * S * M),
                              a.output(B * M)};
  kernels.lmn_forward(forward, threads());
  const LmnBackward<T> backward{lmn,
                                forward.hidden,
                                incoming,
                                incoming,
                                a.input(B * M),
                                a.output(B * S * H),
                                a.output(B * S * M),
                                a.output(B * M)};
  kernels.lmn_backward(backward, threads());
  const Factor<T> current{x, D, false, nullptr, a.output(D * H), 1, D};
  const Factor<T> previous{forward.memory, M, true, forward.m0, a.output(M * H), H, 1};
  kernels.weight_gradients(
      {B, S, H, lengths, backward.delta_hidden, {current, previous}, a.output(H), in_bfloat16},
      threads());

  const LstmProblem<T> lstm{B, S, H, lengths, a.input(B * H), nullptr, in_bfloat16};
  const T* weight = a.input((D + H + 1) * 4 * H, scale);
  const LstmForward<T> cell{lstm,
                            {x, D},
                            weight,
                            a.input(B * H),
                            a.output(B * S * H),
                            a.output(B * H),
                            a.output(B * H),
                            a.output(B * S * 4 * H),
                            a.output(B * S * H)};
  kernels.lstm_forward(cell, threads());
  kernels.lstm_backward({lstm, weight + D * 4 * H, cell.gates, cell.cells, incoming, a.input(B * H),
                         a.input(B * H), a.output(B * S * 4 * H), a.output(B * H), a.output(B * H)},
                        threads());

  const Autoencoder<T> autoencoder{weight, a.input((H + 1) * 4 * H, scale), a.input((H + 1) * D),
                                   H};
  kernels.score({B, S, D, 1, lengths, x, &autoencoder, a.output(B)}, threads());
}

template <class T>
void run_all() {
  constexpr Index B = 9, S = 4, D = 3, H = 21, M = 18, K = 6, P = 17000;
  const Index lengths[B] = {4, 1, 3, 4, 2, 4, 4, 4, 3};
  const cpu::Kernels<T> kernels = cpu::active_kernels<T>();
  Arrays<T> a;
  run_recurrences(a, B, S, H, false);
  run_recurrences(a, 1, 1, 139, false);   // The weights are read in place.
  run_recurrences(a, 2, 40, 139, false);  // The threads share each step.
  const T* x = a.input(B * S * D);

  const Index dilations[] = {1, 2}, windows[] = {3, 1}, filters = 2 * kGroup;
  kernels.pool_convolutions({B, S, D, filters, lengths, dilations, windows, x,
                             a.input((D + kTaps + 1 + 2 * kThresholds) * filters),
                             a.output(B * 2 * kThresholds * filters)},
                            1);

  const Index kinds[] = {kTrims, kDifferences};
  kernels.pool_contests({B, S, D, filters, lengths, dilations, kinds, x,
                         a.input((D + kRivals * (kTaps + kLevels)) * filters),
                         a.output(B * (kLevels + 2) * kRivals * filters)},
                        1);

  Arrays<float> f;
  const Index waves = 5, terms = 3, plain = 5 * D + 1;
  const Index width = ((kLevels + 2) * kRivals + 4 * kThresholds) * filters + 4 * waves + plain;
  const std::vector<float> runs(D * waves, 1);
  const Filters patterns{filters, dilations, windows,
                         f.input((D + kTaps + 1 + 2 * kThresholds) * filters)};
  kernels.sequence_columns(
      {B, S, D, width, terms, plain,
       Filters{filters, dilations, kinds, f.input((D + kRivals * (kTaps + kLevels)) * filters)},
       patterns, patterns, Waves{waves, f.input(terms * D * waves), f.input(waves)},
       Waves{waves, f.input((kSpreadRows * D + 1) * waves), f.input(waves)}, f.input(D * waves),
       runs.data(), lengths, x, f.output(B * width), a.output(B * plain)},
      2);
  if (sizeof(T) == sizeof(float)) f.print();  // Columns are float32 for either input.

  for (const bool is_gaussian : {true, false}) {
    Kaf<T> kaf{B,
               S,
               H,
               20,
               3,
               is_gaussian,
               a.input(B * S * H, 4),
               a.input(S * 20),
               nullptr,
               a.output(B * S * H),
               nullptr};
    kernels.kaf(kaf, 1);
    kaf.incoming = a.input(B * S * H), kaf.result = a.output(B * S * H),
    kaf.grad_alpha = a.output(S * 20);
    kernels.kaf(kaf, 1);
  }
  const Pull<T> term{P, a.input(P), a.input(P), a.input(P), a.input(P), a.output(P)};
  *a.output(1) = T(kernels.pull(&term, 1, 0.5, 1));

  T* squares = a.output(H * M);
  std::fill_n(squares, H * M, T(1));
  kernels.add_squared_products({B, S, H, M, a.input(B * S * H), a.input(B * S * M), squares}, 1);

  const T* rows = a.input(K * P);
  std::vector<T> grad(P);
  for (Index i = 0; i < P; ++i) grad[i] = T(0.5) - rows[i] - rows[4 * P + i];
  kernels.project({K, P, grad.data(), rows, P, 1, 0, 0, a.output(P), nullptr}, threads());
  a.print();
}

}  // namespace

int main() {
  std::puts(cpu::instruction_set().c_str());
  std::puts("float32");
  run_all<float>();
  std::puts("float64");
  run_all<double>();
  std::puts("bfloat16");
  Arrays<float> rounded;
  run_recurrences(rounded, 9, 4, 139, true);
  rounded.print();
}
