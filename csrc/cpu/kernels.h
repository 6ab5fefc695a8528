// The entry points of kernels.cpp, which is compiled once for each instruction set.
#pragma once

#include "arguments.h"

namespace fastcl::cpu {

template <class T>
struct Kernels {
  void (*lmn_forward)(const LmnForward<T>&, int threads);
  void (*lmn_backward)(const LmnBackward<T>&, int threads);
  void (*lstm_forward)(const LstmForward<T>&, int threads);
  void (*lstm_backward)(const LstmBackward<T>&, int threads);
  void (*weight_gradients)(const WeightGradients<T>&, int threads);
  void (*pool_convolutions)(const Convolution<T>&, int threads);
  void (*pool_contests)(const Contests<T>&, int threads);
  void (*sequence_columns)(const Columns<T>&, int threads);
  void (*kaf)(const Kaf<T>&, int threads);
  // Returns the sum of weight * (x - anchor)^2.
  double (*pull)(const Pull<T>* terms, Index count, double scale, int threads);
  void (*add_squared_products)(const SquaredProducts<T>&, int threads);
  void (*score)(const Scoring<T>&, int threads);
  void (*project)(const Projection<T>&, int threads);
};

struct KernelSet {
  Kernels<float> float32;
  Kernels<double> float64;
};

extern const KernelSet generic_kernels, avx2_kernels, avx512_kernels, avx512bf16_kernels;

}  // namespace fastcl::cpu
