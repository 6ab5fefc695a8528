// The LMN recurrence.
//
// The memory is linear, so it would pile up the rounding of every step, and a rounded W_mm could
// make it grow. That one product is therefore never in bfloat16.
#pragma once

#include "cpu/recurrent.h"

namespace fastcl::cpu {
namespace {

template <class T>
void lmn_forward_pass(const LmnForward<T>& p, const Workers& workers) {
  const Index D = p.inputs.size, H = p.hidden_size, M = p.memory_size;
  const Usage usage = usage_of(p), exact{p.batch, p.steps, false};
  const Weights<T> w_xh({p.w_xh, D, H, true}, usage, workers.all);
  const Weights<T> w_mh({p.w_mh, M, H, true}, usage, workers.all);
  const Weights<T> w_hm({p.w_hm, H, M, true}, usage, workers.all);
  const Weights<T> w_mm({p.w_mm, M, M, true}, exact, workers.all);
  const Bias<T> b_h(p.b_h, H), b_m(p.b_m, M);
  prepare_result(p, p.hidden, H);
  prepare_result(p, p.memory, M);

  workers.for_each_group(p, [&](const RowGroup& group) {
    const Sequences<T> hidden{p.hidden, group, p.steps, H}, memory{p.memory, group, p.steps, M};
    InputSums<T> inputs({p.inputs.data, group, p.steps, D}, w_xh, b_h, H, workers.for_inputs);
    const RowBuffer<T> even(group.size, M), odd(group.size, M);
    gather<T>(even, p.m0, group, M);

    for (Index t = 0; t < group.length[0]; ++t) {
      const Index rows = group.running_at(t);
      const Rows<T> before = t % 2 ? odd : even, m = t % 2 ? even : odd;

      // h = tanh(W_xh x + b_h + W_mh m)
      const Rows<T> h = inputs.at(t);
      workers.for_steps.split(H, kPanelWidth<T>, [&](Span units) {
        w_mh.multiply(h, h, before, rows, units, t);
        for (Index r = 0; r < rows; ++r) {
          for (Index u = units.first; u < units.end; u += kLanes<T>) {
            const Vec<T> value = tanh<T>(load(h[r] + u));
            store(h[r] + u, value);
            store_part(hidden.at(r, t), u, H, value);
          }
        }
      });

      // m = b_m + W_mm m + W_hm h
      workers.for_steps.split(M, kPanelWidth<T>, [&](Span units) {
        w_mm.multiply(m, b_m, before, rows, units, t);
        w_hm.multiply(m, m, h, rows, units, t);
        for (Index r = 0; r < rows; ++r) {
          copy(memory.at(r, t) + units.first, m[r] + units.first, units.end - units.first);
        }
      });
    }

    for (Index r = 0; r < group.size; ++r) {
      copy(p.last + group.row[r] * M, memory.at(r, group.length[r] - 1), M);
    }
    hidden.clear_padding();
    memory.clear_padding();
  });
}

template <class T>
void lmn_backward_pass(const LmnBackward<T>& p, const Workers& workers) {
  const Index H = p.hidden_size, M = p.memory_size;
  const Usage usage = usage_of(p), exact{p.batch, p.steps, false};
  const Weights<T> w_hm({p.w_hm, M, H}, usage, workers.all);
  const Weights<T> w_mh({p.w_mh, H, M}, usage, workers.all);
  const Weights<T> w_mm({p.w_mm, M, M}, exact, workers.all);
  const Bias<T> zero(nullptr, larger(H, M));
  prepare_result(p, p.delta_hidden, H);
  prepare_result(p, p.delta_memory, M);

  workers.for_each_group(p, [&](const RowGroup& group) {
    const Sequences<const T> hidden{p.hidden, group, p.steps, H};
    const Sequences<T> delta_hidden{p.delta_hidden, group, p.steps, H};
    const Sequences<T> delta_memory{p.delta_memory, group, p.steps, M};
    const RowBuffer<T> dm(group.size, M), dh(group.size, H), carried(group.size, M);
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
      workers.for_steps.split(H, kPanelWidth<T>, [&](Span units) {
        w_hm.multiply(dh, zero, dm, rows, units, t);
        for (Index r = 0; r < rows; ++r) {
          for (Index u = units.first; u < units.end; u += kLanes<T>) {
            const Vec<T> h = load_part(hidden.at(r, t), u, H);
            const Vec<T> incoming = load_gradient(p.grad_hidden, group.row[r], t, u, H);
            const Vec<T> value = (load(dh[r] + u) + incoming) * (T(1) - h * h);
            store(dh[r] + u, value);
            store_part(delta_hidden.at(r, t), u, H, value);
          }
        }
      });

      // carried = dm W_mm + dh W_mh
      workers.for_steps.split(M, kPanelWidth<T>, [&](Span units) {
        w_mm.multiply(carried, zero, dm, rows, units, t);
        w_mh.multiply(carried, carried, dh, rows, units, t);
      });
    }

    scatter<T>(p.grad_m0, carried, group, M);
    delta_hidden.clear_padding();
    delta_memory.clear_padding();
  });
}

template <class T>
Workload lmn_workload(const LmnProblem<T>& p, Index input_size) {
  const Index H = p.hidden_size, M = p.memory_size;
  return {p.batch, p.steps, input_size * H, M * (2 * H + M), 2};
}

template <class T>
void lmn_forward(const LmnForward<T>& p, int threads) {
  with_workers<T>(lmn_workload(p, p.inputs.size), threads,
                  [&](const Workers& workers) { lmn_forward_pass(p, workers); });
}

template <class T>
void lmn_backward(const LmnBackward<T>& p, int threads) {
  with_workers<T>(lmn_workload(p, 0), threads,
                  [&](const Workers& workers) { lmn_backward_pass(p, workers); });
}

}  // namespace
}  // namespace fastcl::cpu
