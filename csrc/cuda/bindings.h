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
void bind_choices(pybind11::module_ module) {
  module.def("choose_lmn", &choose_lmn<T>);
  module.def("choose_lstm", &choose_lstm<T>);
  if constexpr (sizeof(T) == 2) {
    bind_recurrences<Device, T>(module);
  } else {
    module.def("choose_score", &choose_score<T>);
    module.def("choose_project", &choose_project);
  }
}

inline void bind(pybind11::module_ module) {
  pybind11::class_<Choice>(module, "Choice", pybind11::module_local())
      .def_property_readonly("serves", [](Choice c) { return c.kernel != Kernel::kNone; })
      .def_property_readonly("is_wide", [](Choice c) { return c.kernel == Kernel::kWide; })
      .def_readonly("workspace_bytes", &Choice::workspace_bytes)
      .def_readonly("rows_at_once", &Choice::rows_at_once);
  bind_device<Device>(module);
  bind_choices<float>(module.attr("float32"));
  bind_choices<double>(module.attr("float64"));
  bind_choices<Float16>(module.def_submodule("float16"));
  bind_choices<BFloat16>(module.def_submodule("bfloat16"));
  module.def("project_workspace_bytes", &project_workspace_bytes);
}

}  // namespace fastcl::cuda
