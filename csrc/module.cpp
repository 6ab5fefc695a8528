// fastcl._C: plain C++ that never links libtorch, so one build serves every torch version.
#include <cstring>

#include "bindings.h"
#include "cpu/dispatch.h"
#include "cpu/team.h"
#include "direct.h"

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
                      Address delta, FactorFields first, FactorFields second, Address bias,
                      bool in_bfloat16) {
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
                                             pointer<T>(bias),
                                             in_bfloat16},
                                            threads);
}

template <class T>
void pool_convolutions(int threads, Sizes sizes, const std::vector<Index>& dilations,
                       const std::vector<Index>& windows, Address lengths, Address x,
                       Address weight, Address pooled) {
  const pybind11::gil_scoped_release without_gil;
  cpu::active_kernels<T>().pool_convolutions(
      {sizes[0], sizes[1], sizes[2], sizes[3], pointer<Index>(lengths), dilations.data(),
       windows.data(), pointer<T>(x), pointer<T>(weight), pointer<T>(pooled)},
      threads);
}

template <class T>
void pool_contests(int threads, Sizes sizes, const std::vector<Index>& dilations,
                   const std::vector<Index>& kinds, Address lengths, Address x, Address weight,
                   Address pooled) {
  const pybind11::gil_scoped_release without_gil;
  cpu::active_kernels<T>().pool_contests(
      {sizes[0], sizes[1], sizes[2], sizes[3], pointer<Index>(lengths), dilations.data(),
       kinds.data(), pointer<T>(x), pointer<T>(weight), pointer<T>(pooled)},
      threads);
}

using FilterArguments = std::tuple<Address, std::vector<Index>, std::vector<Index>>;
using WaveArguments = std::tuple<Index, Address, Address>;

Filters filters_of(const FilterArguments& arguments) {
  const auto& [weight, dilations, settings] = arguments;
  return {kGroup * Index(dilations.size()), dilations.data(), settings.data(),
          pointer<float>(weight)};
}

Waves waves_of(const WaveArguments& arguments) {
  const auto& [count, weight, heights] = arguments;
  return {count, pointer<float>(weight), pointer<float>(heights)};
}

template <class T>
void sequence_columns(int threads, Sizes sizes, Index terms, Index plain_width,
                      const FilterArguments& contests, const FilterArguments& slopes,
                      const FilterArguments& patterns, const WaveArguments& outline,
                      const WaveArguments& levels, Address directions, Address runs,
                      Address lengths, Address x, Address columns, Address plain) {
  const pybind11::gil_scoped_release without_gil;
  cpu::active_kernels<T>().sequence_columns(
      {sizes[0], sizes[1], sizes[2], sizes[3], terms, plain_width, filters_of(contests),
       filters_of(slopes), filters_of(patterns), waves_of(outline), waves_of(levels),
       pointer<float>(directions), pointer<float>(runs), pointer<Index>(lengths), pointer<T>(x),
       pointer<float>(columns), pointer<T>(plain)},
      threads);
}

template <class T>
void kaf(int threads, Sizes sizes, double boundary, bool is_gaussian, Address x, Address alpha,
         Address incoming, Address result, Address grad_alpha) {
  const pybind11::gil_scoped_release without_gil;
  cpu::active_kernels<T>().kaf(
      {sizes[0], sizes[1], sizes[2], sizes[3], boundary, is_gaussian, pointer<T>(x),
       pointer<T>(alpha), pointer<T>(incoming), pointer<T>(result), pointer<T>(grad_alpha)},
      threads);
}

template <class T>
double pull(int threads, const std::vector<std::array<Address, 5>>& arrays,
            const std::vector<Index>& sizes, double scale) {
  const pybind11::gil_scoped_release without_gil;
  std::vector<Pull<T>> terms;
  for (const auto& [x, anchor, weight, base, result] : arrays) {
    terms.push_back({sizes.at(terms.size()), pointer<T>(x), pointer<T>(anchor), pointer<T>(weight),
                     pointer<T>(base), pointer<T>(result)});
  }
  return cpu::active_kernels<T>().pull(terms.data(), terms.size(), scale, threads);
}

template <class T>
void add_squared_products(int threads, std::array<Index, 4> sizes, Address left, Address right,
                          Address total) {
  const pybind11::gil_scoped_release without_gil;
  const auto [batch, positions, rows, columns] = sizes;
  cpu::active_kernels<T>().add_squared_products(
      {batch, positions, rows, columns, pointer<T>(left), pointer<T>(right), pointer<T>(total)},
      threads);
}

template <class T>
void bind_cpu_only(pybind11::module_ module) {
  module.def("weight_gradients", &weight_gradients<T>);
  module.def("pool_convolutions", &pool_convolutions<T>);
  module.def("pool_contests", &pool_contests<T>);
  module.def("sequence_columns", &sequence_columns<T>);
  module.def("kaf", &kaf<T>);
  module.def("pull", &pull<T>);
  module.def("add_squared_products", &add_squared_products<T>);
}

}  // namespace
}  // namespace fastcl

PYBIND11_MODULE(_C, module) {
  using namespace fastcl;
  // Raise this, and its copy in fastcl/ops/_extension.py, when a signature or layout changes.
  module.attr("interface") = 11;
  module.attr("compiler") = FASTCL_COMPILER;

  pybind11::module_ host = module.def_submodule("cpu");
  host.def("instruction_sets", &cpu::instruction_sets);
  host.def("instruction_set", &cpu::instruction_set);
  host.def("use_instruction_set", &cpu::use_instruction_set);
  host.def("use_openmp", &cpu::use_openmp);
  host.def("same_bytes", [](Address first, Address second, std::size_t count) {
    return std::memcmp(pointer<void>(first), pointer<void>(second), count) == 0;
  });
  bind_device<Cpu>(host);
  direct::bind(host);
  bind_cpu_only<float>(host.attr("float32"));
  bind_cpu_only<double>(host.attr("float64"));

#if defined(FASTCL_CUDA_ARCHITECTURES)
  pybind11::module_ device = module.def_submodule("cuda");
  device.attr("architectures") = FASTCL_CUDA_ARCHITECTURES;
  cuda::bind(device);
#endif
}
