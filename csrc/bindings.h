// Binds the ops of one kind of device to Python. Arrays arrive as addresses, with 0 for none.
// Nothing is checked here: fastcl.ops is the only caller.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstdint>
#include <vector>

#include "arguments.h"

namespace fastcl {

using Address = std::uintptr_t;
using Sizes = std::array<Index, 4>;  // in the order of the op's struct

template <class T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// An address and three strides.
template <class T>
Strided<T> strided(const std::array<Address, 4>& array) {
  return {pointer<T>(array[0]), Index(array[1]), Index(array[2]), Index(array[3])};
}

// In the order of LmnProblem.
using LmnArrays = std::array<Address, 6>;

template <class T>
LmnProblem<T> lmn_problem(Sizes sizes, const LmnArrays& arrays, bool in_bfloat16) {
  const auto [B, steps, H, M] = sizes;
  const auto [lengths, w_mh, w_hm, w_mm, folded, workspace] = arrays;
  return {B,
          steps,
          H,
          M,
          pointer<Index>(lengths),
          pointer<T>(w_mh),
          pointer<T>(w_hm),
          pointer<T>(w_mm),
          pointer<T>(folded),
          pointer<void>(workspace),
          in_bfloat16};
}

// `Device` has a static `run(arguments, context)` for each op, and names its `Context` type.
template <class Device, class T>
void bind_recurrences(pybind11::module_ module) {
  using State = Carried<T>;
  using Context = typename Device::Context;
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;

  module.def(
      "lmn_forward",
      [](Context context, Sizes sizes, LmnArrays arrays, Address x, Address w_xh, Address b_h,
         Address b_m, Address m0, Address hidden, Address memory, Address last, Index input_size,
         bool in_bfloat16) {
        Device::run(LmnForward<T>{lmn_problem<T>(sizes, arrays, in_bfloat16),
                                  Inputs<T>{pointer<T>(x), input_size}, pointer<T>(w_xh),
                                  pointer<T>(b_h), pointer<T>(b_m), pointer<State>(m0),
                                  pointer<T>(hidden), pointer<T>(memory), pointer<State>(last)},
                    context);
      },
      without_gil);

  module.def(
      "lmn_backward",
      [](Context context, Sizes sizes, LmnArrays arrays, std::array<Address, 4> grad_memory,
         std::array<Address, 4> grad_hidden, Address hidden, Address grad_last,
         Address delta_hidden, Address delta_memory, Address grad_m0, bool in_bfloat16) {
        Device::run(LmnBackward<T>{lmn_problem<T>(sizes, arrays, in_bfloat16), pointer<T>(hidden),
                                   strided<T>(grad_memory), strided<T>(grad_hidden),
                                   pointer<State>(grad_last), pointer<T>(delta_hidden),
                                   pointer<T>(delta_memory), pointer<State>(grad_m0)},
                    context);
      },
      without_gil);

  module.def(
      "lstm_forward",
      [](Context context, Index batch, Index steps, Index input_size, Index hidden_size,
         Address lengths, Address c0, Address x, Address weight, Address h0, Address outputs,
         Address last_h, Address last_c, Address gates, Address cells, Address workspace,
         bool in_bfloat16) {
        const LstmProblem<T> problem{batch,
                                     steps,
                                     hidden_size,
                                     pointer<Index>(lengths),
                                     pointer<State>(c0),
                                     pointer<void>(workspace),
                                     in_bfloat16};
        Device::run(
            LstmForward<T>{problem, Inputs<T>{pointer<T>(x), input_size}, pointer<T>(weight),
                           pointer<State>(h0), pointer<T>(outputs), pointer<State>(last_h),
                           pointer<State>(last_c), pointer<T>(gates), pointer<T>(cells)},
            context);
      },
      without_gil);

  module.def(
      "lstm_backward",
      [](Context context, Index batch, Index steps, Index hidden_size,
         std::array<Address, 4> grad_outputs, Address lengths, Address c0, Address recurrent,
         Address gates, Address cells, Address grad_last_h, Address grad_last_c, Address delta,
         Address grad_h0, Address grad_c0, Address workspace, bool in_bfloat16) {
        const LstmProblem<T> problem{batch,
                                     steps,
                                     hidden_size,
                                     pointer<Index>(lengths),
                                     pointer<State>(c0),
                                     pointer<void>(workspace),
                                     in_bfloat16};
        Device::run(
            LstmBackward<T>{problem, pointer<T>(recurrent), pointer<T>(gates), pointer<T>(cells),
                            strided<T>(grad_outputs), pointer<State>(grad_last_h),
                            pointer<State>(grad_last_c), pointer<T>(delta), pointer<State>(grad_h0),
                            pointer<State>(grad_c0)},
            context);
      },
      without_gil);
}

template <class Device, class T>
void bind_ops(pybind11::module_ module) {
  using Context = typename Device::Context;
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  bind_recurrences<Device, T>(module);

  module.def(
      "score",
      [](Context context, Sizes sizes, const std::vector<Address>& weights,
         const std::vector<Index>& hidden_sizes, Address lengths, Address x, Address errors) {
        std::vector<Autoencoder<T>> autoencoders;
        for (Index n = 0; n < sizes[3]; ++n) {
          autoencoders.push_back({pointer<T>(weights[3 * n]), pointer<T>(weights[3 * n + 1]),
                                  pointer<T>(weights[3 * n + 2]), hidden_sizes[n]});
        }
        Device::run(Scoring<T>{sizes[0], sizes[1], sizes[2], sizes[3], pointer<Index>(lengths),
                               pointer<T>(x), autoencoders.data(), pointer<T>(errors)},
                    context);
      },
      without_gil);

  module.def(
      "project",
      [](Context context, Index tasks, Index parameters, Index row_stride, Index column_stride,
         double margin, double ridge, Address grad, Address rows, Address result, Address workspace,
         Address gram) {
        Device::run(Projection<T>{tasks, parameters, pointer<T>(grad), pointer<T>(rows), row_stride,
                                  column_stride, margin, ridge, pointer<T>(result),
                                  pointer<void>(workspace), pointer<double>(gram)},
                    context);
      },
      without_gil);
}

template <class Device>
void bind_device(pybind11::module_ module) {
  bind_ops<Device, float>(module.def_submodule("float32"));
  bind_ops<Device, double>(module.def_submodule("float64"));
}

}  // namespace fastcl
