// fastcl._C: plain C++ that never links libtorch, so one build serves every torch version.
#include "bindings.h"
#include "cpu/dispatch.h"
#include "cpu/runtime.h"

#if defined(FASTCL_CUDA_ARCHITECTURES)
#include "cuda/bindings.h"
#endif

namespace fastcl {
namespace {

struct Cpu {
  using Context = int;  // the thread count

  template <class T>
  static void run(const LmnForward<T>& arguments, int threads) {
    cpu::active_kernels<T>().lmn_forward(arguments, threads);
  }
  template <class T>
  static void run(const LmnBackward<T>& arguments, int threads) {
    cpu::active_kernels<T>().lmn_backward(arguments, threads);
  }
  template <class T>
  static void run(const LstmForward<T>& arguments, int threads) {
    cpu::active_kernels<T>().lstm_forward(arguments, threads);
  }
  template <class T>
  static void run(const LstmBackward<T>& arguments, int threads) {
    cpu::active_kernels<T>().lstm_backward(arguments, threads);
  }
  template <class T>
  static void run(const Scoring<T>& arguments, int threads) {
    cpu::active_kernels<T>().score(arguments, threads);
  }
  template <class T>
  static void run(const Projection<T>& arguments, int threads) {
    cpu::active_kernels<T>().project(arguments, threads);
  }
};

using FactorFields = std::array<Address, 7>;  // in the order of Factor

template <class T>
void weight_gradients(int threads, Index batch, Index steps, Index width, Address lengths,
                      Address delta, FactorFields first, FactorFields second, Address bias) {
  const auto factor = [](const FactorFields& f) {
    return Factor<T>{pointer<T>(f[0]), Index(f[1]), f[2] != 0,  pointer<T>(f[3]),
                     pointer<T>(f[4]), Index(f[5]), Index(f[6])};
  };
  const pybind11::gil_scoped_release without_gil;
  cpu::active_kernels<T>().weight_gradients({batch,
                                             steps,
                                             width,
                                             pointer<Index>(lengths),
                                             pointer<T>(delta),
                                             {factor(first), factor(second)},
                                             pointer<T>(bias)},
                                            threads);
}

}  // namespace
}  // namespace fastcl

PYBIND11_MODULE(_C, module) {
  using namespace fastcl;
  // Raise this, and its copy in fastcl/ops/_extension.py, when a signature or layout changes.
  module.attr("interface") = 3;
  module.attr("compiler") = FASTCL_COMPILER;

  pybind11::module_ host = module.def_submodule("cpu");
  host.def("instruction_sets", &cpu::instruction_sets);
  host.def("instruction_set", &cpu::instruction_set);
  host.def("use_instruction_set", &cpu::use_instruction_set);
  host.def("use_openmp", &cpu::use_openmp);
  bind_device<Cpu>(host);
  pybind11::module_(host.attr("float32")).def("weight_gradients", &weight_gradients<float>);
  pybind11::module_(host.attr("float64")).def("weight_gradients", &weight_gradients<double>);

#if defined(FASTCL_CUDA_ARCHITECTURES)
  pybind11::module_ device = module.def_submodule("cuda");
  device.attr("architectures") = FASTCL_CUDA_ARCHITECTURES;
  cuda::bind(device);
#endif
}
