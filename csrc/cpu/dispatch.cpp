#include "cpu/dispatch.h"

#include <atomic>
#include <stdexcept>

namespace fastcl::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const KernelSet* kernels;
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found;
#if defined(FASTCL_X86)
  __builtin_cpu_init();  // Static initialisers may run before the compiler's own call.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#if defined(FASTCL_BF16)
    // Compilers take that instruction set to include AVX-512 BW.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw")) {
      found.push_back({"avx512bf16", &avx512bf16_kernels});
    }
#endif
    if (__builtin_cpu_supports("avx512f")) found.push_back({"avx512", &avx512_kernels});
    found.push_back({"avx2", &avx2_kernels});
  }
#endif
  found.push_back({"generic", &generic_kernels});
  return found;
}

const std::vector<InstructionSet> supported = detect();
std::atomic<const InstructionSet*> active{&supported.front()};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported) names.push_back(set.name);
  return names;
}

std::string instruction_set() { return active.load()->name; }

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : supported) {
    if (name == set.name) {
      active = &set;
      return;
    }
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

template <>
Kernels<float> active_kernels() {
  return active.load()->kernels->float32;
}

template <>
Kernels<double> active_kernels() {
  return active.load()->kernels->float64;
}

}  // namespace fastcl::cpu
