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

// Call an op only for sizes that its `serves` function accepts.
template <class T>
bool lmn_serves(int device, Index hidden_size, Index memory_size);
template <class T>
bool lstm_serves(int device, Index hidden_size);
template <class T>
bool score_serves(int device, Index input_size, Index widest);
bool project_serves(int device, Index tasks);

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
