// The product's own CUDA bindings over the emulator, and a few probes for the tests.
#include "cuda/bindings.h"
#include "cuda/launch.cuh"

namespace {

__global__ void read_shared_memory(float* target) {
  using namespace fastcl::cuda;
  if (threadIdx.x == 0) *target = *reinterpret_cast<float*>(shared_memory);
}

// Launches without the product's helper, and returns what fresh shared memory holds.
float probe(int device, unsigned blocks, unsigned threads, std::size_t shared_bytes,
            bool is_cooperative) {
  float value = 0;
  cudaLaunchAttribute cooperative{cudaLaunchAttributeCooperative, {is_cooperative}};
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), shared_bytes,
                                  nullptr,      &cooperative,  1};
  fastcl::cuda::check(cudaSetDevice(device), "select the device");
  fastcl::cuda::check(cudaLaunchKernelEx(&config, read_shared_memory, &value), "launch the probe");
  return value;
}

}  // namespace

PYBIND11_MODULE(emulated_cuda, module) {
  using emulator::Launch;
  fastcl::cuda::bind(module);
  module.attr("architectures") = "emulated";
  module.def("probe", &probe);
  module.def("take_launches", &emulator::take_launches);
  module.def("set_dry_run", &emulator::set_dry_run);
  module.def("stick_stamps", &emulator::stick_stamps);
  pybind11::class_<Launch>(module, "Launch")
      .def_readonly("kernel", &Launch::kernel)
      .def_readonly("stream", &Launch::stream)
      .def_readonly("device", &Launch::device)
      .def_readonly("blocks", &Launch::blocks)
      .def_readonly("threads", &Launch::threads)
      .def_readonly("shared_bytes", &Launch::shared_bytes)
      .def_readonly("is_cooperative", &Launch::is_cooperative);
}
