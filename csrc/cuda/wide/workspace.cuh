// The workspace of a wide launch: each block's packed weights, and then each group's mail.
#pragma once

#include "cuda/wide/mail.cuh"

namespace fastcl::cuda {

// The recurrent matrix of a pass. Its rows are the gates of all units, and its columns the state.
template <class T>
struct Matrix {
  const T* data;
  Index row_stride, column_stride;
  int first_linear;  // From this unit on, a pass takes care of the diagonal itself.
};

// A kernel and its sizes, for one state on one GPU.
struct Layout {
  int size, width, units, gates, halves;
  bool scatters;
  int shared_bytes;
  int blocks = 0, most_groups = 0;

  // These count uint4.
  __host__ __device__ int block_weights() const { return gates * units * width * halves / 8; }
  int slot_size() const { return blocks * units * kRows / 4 * (scatters ? blocks : 1); }
  int workspace_size(int groups) const {
    return blocks * block_weights() + groups * 2 * slot_size();
  }
};

// Packs the weights and clears the mail, in one launch.
template <class T>
void prepare_workspace(Matrix<T> matrix, Layout layout, int groups, uint4* workspace, const Limits&,
                       Target);

}  // namespace fastcl::cuda
