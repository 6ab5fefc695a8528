// An LSTM layer.
#pragma once

#include "cpu/lstm_cell.h"
#include "cpu/recurrent.h"

namespace fastcl::cpu {
namespace {

template <class T>
void lstm_forward_pass(const LstmForward<T>& p, const Workers& workers) {
  const Index D = p.inputs.size, H = p.hidden_size;
  const LstmWeights<T> weights(p.weight, D, H, usage_of(p), workers.all);
  prepare_result(p, p.outputs, H);
  prepare_result(p, p.gates, 4 * H);
  prepare_result(p, p.cells, H);

  workers.for_each_group(p, [&](const RowGroup& group) {
    const Sequences<T> outputs{p.outputs, group, p.steps, H};
    const Sequences<T> kept_gates{p.gates, group, p.steps, 4 * H};
    const Sequences<T> kept_cells{p.cells, group, p.steps, H};
    InputSums<T> inputs({p.inputs.data, group, p.steps, D}, weights.input, weights.bias, 4 * H,
                        workers.for_inputs);
    // A finished row keeps its h and c.
    const RowBuffer<T> h(group.size, H), c(group.size, H);
    gather<T>(h, p.h0, group, H);
    gather<T>(c, p.c0, group, H);

    for (Index t = 0; t < group.length[0]; ++t) {
      const Index rows = group.running_at(t);
      const Rows<T> gates = inputs.at(t);
      if (t > 0 || p.h0) {  // A state of zeros adds nothing.
        workers.for_steps.split(4 * H, kPanelWidth<T>, [&](Span columns) {
          weights.recurrent.multiply(gates, gates, h, rows, columns, t);
        });
      }
      workers.for_steps.split(rows, 1, [&](Span part) {
        const auto kept = [&](Index r) { return p.gates ? kept_gates.at(r, t) : nullptr; };
        lstm_cell<T>(gates, c, h, part, H, kept);
        for (Index r = part.first; r < part.end; ++r) {
          copy(outputs.at(r, t), h[r], H);
          if (p.cells) copy(kept_cells.at(r, t), c[r], H);
        }
      });
    }

    scatter<T>(p.last_h, h, group, H);
    scatter<T>(p.last_c, c, group, H);
    outputs.clear_padding();
  });
}

template <class T>
void lstm_backward_pass(const LstmBackward<T>& p, const Workers& workers) {
  const Index H = p.hidden_size;
  const Weights<T> recurrent({p.recurrent, 4 * H, H, true}, usage_of(p), workers.all);
  const Bias<T> zero(nullptr, H);
  prepare_result(p, p.delta, 4 * H);

  workers.for_each_group(p, [&](const RowGroup& group) {
    const Sequences<const T> gates{p.gates, group, p.steps, 4 * H};
    const Sequences<const T> cells{p.cells, group, p.steps, H};
    const Sequences<T> deltas{p.delta, group, p.steps, 4 * H};
    const RowBuffer<T> dh(group.size, H), dc(group.size, H), c0(group.size, H);
    const RowBuffer<T> delta(group.size, 4 * H);
    // A row is untouched until the loop reaches its last step, where these gradients belong.
    gather<T>(dh, p.grad_last_h, group, H);
    gather<T>(dc, p.grad_last_c, group, H);
    gather<T>(c0, p.c0, group, H);

    // From dh and dc after a step, to the gradient at its gates and dc before it.
    const auto differentiate_cell = [&](Index r, Index t) {
      const T *gate = gates.at(r, t), *before = t > 0 ? cells.at(r, t - 1) : c0[r];
      for (Index u = 0; u < H; u += kLanes<T>) {
        const Vec<T> i = load_part(gate, u, H), f = load_part(gate + H, u, H);
        const Vec<T> g = load_part(gate + 2 * H, u, H), o = load_part(gate + 3 * H, u, H);
        const Vec<T> squashed = tanh<T>(load_part(cells.at(r, t), u, H));
        const Vec<T> at_h = load(dh[r] + u) + load_gradient(p.grad_outputs, group.row[r], t, u, H);
        const Vec<T> at_c = load(dc[r] + u) + at_h * o * (T(1) - squashed * squashed);
        store_part(delta[r], u, H, at_c * g * i * (T(1) - i));
        store_part(delta[r] + H, u, H, at_c * load_part(before, u, H) * f * (T(1) - f));
        store_part(delta[r] + 2 * H, u, H, at_c * i * (T(1) - g * g));
        store_part(delta[r] + 3 * H, u, H, at_h * squashed * o * (T(1) - o));
        store(dc[r] + u, at_c * f);
      }
      copy(deltas.at(r, t), delta[r], 4 * H);
      if (t > 0) prefetch(gate - 4 * H, 4 * H);
    };

    for (Index t = group.length[0] - 1; t >= 0; --t) {
      const Index rows = group.running_at(t);
      workers.for_steps.split(rows, 1, [&](Span part) {
        for (Index r = part.first; r < part.end; ++r) differentiate_cell(r, t);
      });
      workers.for_steps.split(H, kPanelWidth<T>, [&](Span units) {
        recurrent.multiply(dh, zero, delta, rows, units, t);
      });
    }

    scatter<T>(p.grad_h0, dh, group, H);
    scatter<T>(p.grad_c0, dc, group, H);
    deltas.clear_padding();
  });
}

template <class T>
void lstm_forward(const LstmForward<T>& p, int threads) {
  const Index D = p.inputs.size, H = p.hidden_size;
  with_workers<T>({p.batch, p.steps, D * 4 * H, H * 4 * H, 1}, threads,
                  [&](const Workers& workers) { lstm_forward_pass(p, workers); });
}

template <class T>
void lstm_backward(const LstmBackward<T>& p, int threads) {
  const Index H = p.hidden_size;
  with_workers<T>({p.batch, p.steps, 0, H * 4 * H, 1}, threads,
                  [&](const Workers& workers) { lstm_backward_pass(p, workers); });
}

}  // namespace
}  // namespace fastcl::cpu
