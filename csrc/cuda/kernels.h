// The CUDA ops, as the host sees them. Each only queues work on a stream: none waits, copies or
// allocates, so all can be captured in a graph. A failed CUDA call throws std::runtime_error.
#pragma once

#include <cstdint>

#include "arguments.h"

namespace fastcl::cuda {

struct Target {
  int device;
  std::uintptr_t stream;
};

// The narrow kernels keep the weights in one block's registers or shared memory. The wide one
// spreads them over a group of blocks.
enum class Kernel { kNone, kRegisters, kShared, kWide };

struct Choice {
  Kernel kernel = Kernel::kNone;
  int width = 0;              // that the kernel was built for, if it keeps weights in registers
  Index workspace_bytes = 0;  // for the wide kernel, at any batch size
  Index rows_at_once = 0;     // the batch that fills every tile of the wide kernel
};

// Call an op only for sizes that have a kernel. Half precision must be widened for a narrow one.
template <class T>
Choice choose_lmn(int device, Index hidden_size, Index memory_size);
template <class T>
Choice choose_lstm(int device, Index hidden_size);
template <class T>
Choice choose_score(int device, Index input_size, Index widest);
Choice choose_project(int device, Index tasks);

Index project_workspace_bytes(int device, Index tasks, Index parameters);

// Unlike the CPU's, this forward pass takes each weight transposed: [in, out].
template <class T>
void run(const LmnForward<T>&, Target);
template <class T>
void run(const LmnBackward<T>&, Target);
template <class T>
void run(const LstmForward<T>&, Target);
template <class T>
void run(const LstmBackward<T>&, Target);
template <class T>
void run(const Scoring<T>&, Target);
template <class T>
void run(const Projection<T>&, Target);

}  // namespace fastcl::cuda
