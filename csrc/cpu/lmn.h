// The LMN recurrence.
#pragma once

#include "cpu/recurrent.h"

namespace fastcl::cpu {
namespace {

template <class T>
double lmn_step_work(const LmnProblem<T>& p) {
  return 1.0 * p.memory_size * (2 * p.hidden_size + p.memory_size);
}

// A row of state is [x; m; h], so each half of a step is one product. A store to m may spill past
// its end into h, which is always written after it.
template <class T>
void lmn_forward(const LmnForward<T>& p, int threads) {
  const Index D = p.inputs.size, H = p.hidden_size, M = p.memory_size;
  Packed<T> to_hidden(D + M, H), to_memory(M + H, M);
  to_hidden.fill_transposed(0, D, H, p.w_xh);
  to_hidden.fill_transposed(D, M, H, p.w_mh);
  to_memory.fill_transposed(0, M, M, p.w_mm);
  to_memory.fill_transposed(M, H, M, p.w_hm);
  const RowBuffer<T> b_h(1, H), b_m(1, M);
  if (p.b_h) copy(b_h[0], p.b_h, H);
  if (p.b_m) copy(b_m[0], p.b_m, M);
  prepare_result(p, p.hidden, H);
  prepare_result(p, p.memory, M);

  for_each_group(p, lmn_step_work(p) + 1.0 * D * H, threads, [&](const RowGroup& group) {
    const Sequences<const T> x{p.inputs.data, group, p.steps, D};
    const Sequences<T> hidden{p.hidden, group, p.steps, H}, memory{p.memory, group, p.steps, M};
    const Index m_column = padded_width<T>(D), width = m_column + M + padded_width<T>(H);
    const RowBuffer<T> even(group.size, width), odd(group.size, width), sums(group.size, H);
    gather<T>(even.from_column(m_column), p.m0, group, M);

    for (Index t = 0; t < group.length[0]; ++t) {
      const Index rows = group.running_at(t);
      const Rows<T> before = (t % 2 ? odd : even).from_column(m_column);
      const Rows<T> m = (t % 2 ? even : odd).from_column(m_column), h = before.from_column(M);

      // h = tanh(W_xh x + W_mh m + b_h)
      for (Index r = 0; r < rows; ++r) {
        copy(before[r] - D, x.at(r, t), D);
        prefetch(x.at(r, t) + D, D);
      }
      multiply<T>({sums, b_h.repeated(), before.from_column(-D), to_hidden}, rows);
      for (Index r = 0; r < rows; ++r) {
        T* out = hidden.at(r, t);
        for (Index u = 0; u < H; u += kLanes<T>) {
          const Vec<T> value = tanh<T>(load(sums[r] + u));
          store(h[r] + u, value);
          store_part(out, u, H, value);
        }
      }

      // m = W_mm m + W_hm h + b_m
      multiply<T>({m, b_m.repeated(), before, to_memory}, rows);
      for (Index r = 0; r < rows; ++r) copy(memory.at(r, t), m[r], M);
    }

    for (Index r = 0; r < group.size; ++r) {
      copy(p.last + group.row[r] * M, memory.at(r, group.length[r] - 1), M);
    }
    hidden.clear_padding();
    memory.clear_padding();
  });
}

// A row of gradients is [dm; dh], in the same way.
template <class T>
void lmn_backward(const LmnBackward<T>& p, int threads) {
  const Index H = p.hidden_size, M = p.memory_size;
  Packed<T> to_hidden(M, H), to_memory(M + H, M);
  to_hidden.fill_rows(0, M, H, p.w_hm);
  to_memory.fill_rows(0, M, M, p.w_mm);
  to_memory.fill_rows(M, H, M, p.w_mh);
  const RowBuffer<T> zero(1, H > M ? H : M);
  prepare_result(p, p.delta_hidden, H);
  prepare_result(p, p.delta_memory, M);

  for_each_group(p, lmn_step_work(p), threads, [&](const RowGroup& group) {
    const Sequences<const T> hidden{p.hidden, group, p.steps, H};
    const Sequences<T> delta_hidden{p.delta_hidden, group, p.steps, H};
    const Sequences<T> delta_memory{p.delta_memory, group, p.steps, M};
    const RowBuffer<T> dm(group.size, M + padded_width<T>(H));
    const RowBuffer<T> sums(group.size, H), carried(group.size, M);
    const Rows<T> dh = dm.from_column(M);
    // A row is untouched until the loop reaches its last step, where this gradient belongs.
    gather<T>(carried, p.grad_last, group, M);

    for (Index t = group.length[0] - 1; t >= 0; --t) {
      const Index rows = group.running_at(t);

      // dm = what later steps carried back + this step's own gradient
      for (Index r = 0; r < rows; ++r) {
        for (Index u = 0; u < M; u += kLanes<T>) {
          const Vec<T> value =
              load(carried[r] + u) + load_gradient(p.grad_memory, group.row[r], t, u, M);
          store(dm[r] + u, value);
          store_part(delta_memory.at(r, t), u, M, value);
        }
        prefetch(hidden.at(r, t), H);
      }

      // dh = (dm W_hm + this step's own gradient) * (1 - h^2)
      multiply<T>({sums, zero.repeated(), dm, to_hidden}, rows);
      for (Index r = 0; r < rows; ++r) {
        for (Index u = 0; u < H; u += kLanes<T>) {
          const Vec<T> h = load_part(hidden.at(r, t), u, H);
          const Vec<T> own = load_gradient(p.grad_hidden, group.row[r], t, u, H);
          const Vec<T> value = (load(sums[r] + u) + own) * (T(1) - h * h);
          store(dh[r] + u, value);
          store_part(delta_hidden.at(r, t), u, H, value);
        }
      }

      // carried = dm W_mm + dh W_mh
      multiply<T>({carried, zero.repeated(), dm, to_memory}, rows);
    }

    scatter<T>(p.grad_m0, carried, group, M);
    delta_hidden.clear_padding();
    delta_memory.clear_padding();
  });
}

}  // namespace
}  // namespace fastcl::cpu
