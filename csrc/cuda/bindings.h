// Binds the CUDA ops. The tests' emulator includes this too, so it shares the code under test.
#pragma once

#include <utility>

#include "../bindings.h"
#include "cuda/kernels.h"

namespace fastcl::cuda {

struct Device {
  using Context = std::pair<int, std::uintptr_t>;  // the device's index, and a stream

  template <class Arguments>
  static void run(const Arguments& arguments, Context context) {
    cuda::run(arguments, Target{context.first, context.second});
  }
};

template <class T>
void bind_queries(pybind11::module_ module) {
  module.def("lmn_serves", &lmn_serves<T>);
  module.def("lstm_serves", &lstm_serves<T>);
  module.def("score_serves", &score_serves<T>);
  module.def("project_serves", &project_serves);
}

inline void bind(pybind11::module_ module) {
  bind_device<Device>(module);
  bind_queries<float>(module.attr("float32"));
  bind_queries<double>(module.attr("float64"));
  module.def("project_workspace_bytes", &project_workspace_bytes);
}

}  // namespace fastcl::cuda
