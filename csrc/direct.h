// The short way to the CPU kernels, for inference. fastcl/ops/_direct.py says when it is tried.
//
// It reads its tensors through Python's own interface, so it links no libtorch either. It serves
// plain, contiguous tensors of the right shapes, and returns None for all else: the general way
// then serves the call, or says what is wrong with it.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <vector>

#include "cpu/dispatch.h"

namespace fastcl::direct {

namespace py = pybind11;

// What it needs of torch. Looking these up by their text would take as long as a small kernel.
struct Torch {
  explicit Torch(py::module_ torch)
      : tensor(torch.attr("Tensor")),
        parameter(torch.attr("nn").attr("Parameter")),
        float32(torch.attr("float32")),
        float64(torch.attr("float64")),
        int64(torch.attr("int64")) {}

  static py::object name(const char* text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
  }

  const py::object tensor, parameter, float32, float64, int64;
  const py::object dtype = name("dtype"), shape = name("shape"), is_cpu = name("is_cpu");
  const py::object is_contiguous = name("is_contiguous"), requires_grad = name("requires_grad");
  const py::object data_ptr = name("data_ptr"), new_empty = name("new_empty");
};

// A tensor's method, called without the bound method that pybind11 would make.
template <class... Sizes>
py::object call(py::handle self, py::handle method, Sizes... sizes) {
  const py::object held[] = {py::reinterpret_borrow<py::object>(self), py::int_(sizes)...};
  PyObject* arguments[1 + sizeof...(sizes)];
  for (std::size_t i = 0; i <= sizeof...(sizes); ++i) arguments[i] = held[i].ptr();
  PyObject* result =
      PyObject_VectorcallMethod(method.ptr(), arguments, 1 + sizeof...(sizes), nullptr);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// The arguments of one call, whose numbers are of type T. Once one of them is not served,
// `is_served` stays false, and what the methods return means nothing.
template <class T>
class Arguments {
 public:
  Arguments(const Torch& torch, py::handle x, bool is_recording)
      : torch_(torch), x_(x), is_recording_(is_recording) {}

  template <std::size_t kRank>
  std::array<Index, kRank> shape_of(py::handle tensor) {
    std::array<Index, kRank> sizes{};
    const py::handle type = py::type::handle_of(tensor);
    if (!require(type.is(torch_.tensor) || type.is(torch_.parameter))) return sizes;
    const py::tuple shape = tensor.attr(torch_.shape);
    if (!require(shape.size() == kRank)) return sizes;
    for (std::size_t i = 0; i < kRank; ++i) {
      sizes[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), i));
      require(sizes[i] > 0);
    }
    return sizes;
  }

  template <class... Sizes>
  const T* input(py::handle tensor, Sizes... sizes) {
    return data<T>(tensor, sizeof(T) == 4 ? torch_.float32 : torch_.float64, sizes...);
  }

  template <class... Sizes>
  const T* optional(py::handle tensor, Sizes... sizes) {
    return tensor.is_none() ? nullptr : input(tensor, sizes...);
  }

  const Index* lengths(py::handle tensor, Index batch, Index steps) {
    if (tensor.is_none()) return nullptr;
    const Index* values = data<Index>(tensor, torch_.int64, batch);
    for (Index row = 0; is_served && row < batch; ++row) {
      require(1 <= values[row] && values[row] <= steps);
    }
    return values;
  }

  struct Result {
    py::object tensor;
    T* data;
  };

  template <class... Sizes>
  Result result(Sizes... sizes) const {
    const py::object tensor = call(x_, torch_.new_empty, sizes...);
    return {tensor, address_of<T>(tensor)};
  }

  bool require(bool condition) { return is_served = is_served && condition; }

  bool is_served = true;

 private:
  template <class Value, class... Sizes>
  const Value* data(py::handle tensor, py::handle dtype, Sizes... sizes) {
    constexpr std::size_t kRank = sizeof...(sizes);
    const auto has = [&](py::handle flag) { return tensor.attr(flag).ptr() == Py_True; };
    const bool is_plain = require(shape_of<kRank>(tensor) == std::array<Index, kRank>{sizes...}) &&
                          dtype.is(tensor.attr(torch_.dtype)) && has(torch_.is_cpu) &&
                          call(tensor, torch_.is_contiguous).ptr() == Py_True &&
                          !(is_recording_ && has(torch_.requires_grad));
    const Value* values = is_plain ? address_of<Value>(tensor) : nullptr;
    require(values != nullptr);
    return values;
  }

  template <class Value>
  Value* address_of(py::handle tensor) const {
    return static_cast<Value*>(PyLong_AsVoidPtr(call(tensor, torch_.data_ptr).ptr()));
  }

  const Torch& torch_;
  const py::handle x_;
  const bool is_recording_;
};

template <class Problem>
void run(void (*kernel)(const Problem&, int), const Problem& problem, int threads) {
  const py::gil_scoped_release without_gil;
  kernel(problem, threads);
}

// The outputs, and the pair (h, c).
template <class T>
py::object lstm(Arguments<T> a, int threads, py::handle x, py::handle lengths, py::handle weight,
                py::handle state, Index D, Index H) {
  const auto [B, steps, _] = a.template shape_of<3>(x);
  LstmForward<T> p{};
  p.batch = B, p.steps = steps, p.hidden_size = H;
  p.weight = a.input(weight, D + H + 1, 4 * H);
  p.inputs = {a.input(x, B, steps, D), D};
  p.lengths = a.lengths(lengths, B, steps);
  if (!state.is_none() && a.require(PyTuple_Check(state.ptr()) && py::len(state) == 2)) {
    p.h0 = a.input(PyTuple_GET_ITEM(state.ptr(), 0), B, H);
    p.c0 = a.input(PyTuple_GET_ITEM(state.ptr(), 1), B, H);
  }
  if (!a.is_served) return py::none();

  const auto outputs = a.result(B, steps, H), h = a.result(B, H), c = a.result(B, H);
  p.outputs = outputs.data, p.last_h = h.data, p.last_c = c.data;
  run(cpu::active_kernels<T>().lstm_forward, p, threads);
  return py::make_tuple(outputs.tensor, py::make_tuple(h.tensor, c.tensor));
}

// The memory, the hidden units and the last memory. `weights` are the six of fastcl.ops.lmn.
template <class T>
py::object lmn(Arguments<T> a, int threads, py::handle x, py::handle lengths, py::tuple weights,
               py::handle m0) {
  const auto [B, steps, D] = a.template shape_of<3>(x);
  const auto [H, M] = a.template shape_of<2>(weights[1]);
  LmnForward<T> p{};
  p.batch = B, p.steps = steps, p.hidden_size = H, p.memory_size = M;
  p.w_xh = a.input(weights[0], H, D);
  p.w_mh = a.input(weights[1], H, M);
  p.w_hm = a.input(weights[2], M, H);
  p.w_mm = a.input(weights[3], M, M);
  p.b_h = a.optional(weights[4], H);
  p.b_m = a.optional(weights[5], M);
  p.inputs = {a.input(x, B, steps, D), D};
  p.lengths = a.lengths(lengths, B, steps);
  p.m0 = a.optional(m0, B, M);
  if (!a.is_served) return py::none();

  const auto memory = a.result(B, steps, M), hidden = a.result(B, steps, H), last = a.result(B, M);
  p.memory = memory.data, p.hidden = hidden.data, p.last = last.data;
  run(cpu::active_kernels<T>().lmn_forward, p, threads);
  return py::make_tuple(memory.tensor, hidden.tensor, last.tensor);
}

// The errors. `weights` has the three matrices of each autoencoder in turn.
template <class T>
py::object score(Arguments<T> a, int threads, py::handle x, py::handle lengths, py::list weights) {
  const auto [B, steps, D] = a.template shape_of<3>(x);
  std::vector<Autoencoder<T>> autoencoders;
  for (std::size_t first = 0; first + 3 <= weights.size(); first += 3) {
    const Index H = a.template shape_of<2>(weights[first + 1])[0] - 1;
    autoencoders.push_back({a.input(weights[first], D + H + 1, 4 * H),
                            a.input(weights[first + 1], H + 1, 4 * H),
                            a.input(weights[first + 2], H + 1, D), H});
  }
  const Index count = autoencoders.size();
  Scoring<T> p{B,
               steps,
               D,
               count,
               a.lengths(lengths, B, steps),
               a.input(x, B, steps, D),
               autoencoders.data(),
               nullptr};
  if (!a.is_served) return py::none();

  const auto errors = a.result(B, count);
  p.errors = errors.data;
  run(cpu::active_kernels<T>().score, p, threads);
  return errors.tensor;
}

// Binds an op for both types. The dtype of x picks one.
template <class... Others>
void bind_op(py::class_<Torch>& torch, const char* name,
             py::object (*in_float32)(Arguments<float>, int, py::handle, Others...),
             py::object (*in_float64)(Arguments<double>, int, py::handle, Others...)) {
  torch.def(name,
            [=](const Torch& self, int threads, bool is_recording, py::handle x,
                Others... others) -> py::object {
              if (!py::isinstance(x, self.tensor)) return py::none();
              try {
                if (self.float64.is(x.attr(self.dtype))) {
                  return in_float64({self, x, is_recording}, threads, x, others...);
                }
                return in_float32({self, x, is_recording}, threads, x, others...);
              } catch (py::error_already_set& error) {
                // That is how a nested or sparse tensor answers a question about its shape or its
                // memory.
                if (!error.matches(PyExc_RuntimeError)) throw;
                return py::none();
              }
            });
}

inline void bind(py::module_ module) {
  py::class_<Torch> torch(module, "Direct", py::module_local());
  torch.def(py::init<py::module_>());
  bind_op(torch, "lstm", lstm<float>, lstm<double>);
  bind_op(torch, "lmn", lmn<float>, lmn<double>);
  bind_op(torch, "score", score<float>, score<double>);
}

}  // namespace fastcl::direct
