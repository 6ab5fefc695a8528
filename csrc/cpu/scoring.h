// Reconstruction errors of LSTM autoencoders. A job is one autoencoder on one group of rows.
#pragma once

#include "cpu/lstm_cell.h"
#include "cpu/recurrent.h"

namespace fastcl::cpu {
namespace {

template <class T>
class Scorer {
 public:
  Scorer(const Scoring<T>& p, Index index, const RowGroup& group, const Workers& workers)
      : p_(p),
        index_(index),
        group_(group),
        workers_(workers),
        x_{p.x, group, p.steps, p.input_size},
        usage_{group.size, p.steps, false},
        D(p.input_size),
        H(p.autoencoders[index].hidden_size),
        hidden_(group.size, H),
        cell_(group.size, H) {}

  void run() const {
    encode();
    decode();
  }

 private:
  // A finished row keeps its state for the decoder.
  void encode() const {
    const LstmWeights<T> encoder(p_.autoencoders[index_].encoder, D, H, usage_,
                                 workers_.for_inputs);
    InputSums<T> inputs(x_, encoder.input, encoder.bias, 4 * H, workers_.for_inputs);
    for (Index t = 0; t < group_.length[0]; ++t) {
      const Rows<T> gates = inputs.at(t);
      advance(t, encoder.recurrent, gates, gates, hidden_, hidden_);
    }
  }

  // With few rows, the states of several steps wait, so that the readout has full tiles.
  void decode() const {
    const Autoencoder<T>& autoencoder = p_.autoencoders[index_];
    const LstmWeights<T> decoder(autoencoder.decoder, 0, H, usage_, workers_.for_inputs);
    const Weights<T> readout({autoencoder.readout, H, D}, usage_, workers_.for_inputs);
    const Bias<T> readout_bias(autoencoder.readout + H * D, D);
    const Index waiting = ceil_div(2 * kTileRows, group_.size);
    const RowScratch<T> gates(group_.size, 4 * H + kLanes<T>);
    const RowScratch<T> decoded(waiting * group_.size, H), output(waiting * group_.size, D);

    double totals[RowGroup::kCapacity] = {};
    Rows<T> latest = hidden_;
    for (Index first = 0; first < group_.length[0]; first += waiting) {
      const Span steps{first, smaller(first + waiting, group_.length[0])};
      Index count = 0;
      for (Index t = steps.first; t < steps.end; ++t) {
        advance(t, decoder.recurrent, gates, decoder.bias, latest, decoded.from_row(count));
        latest = decoded.from_row(count);
        count += group_.running_at(t);
      }
      workers_.for_steps.split(D, kPanelWidth<T>, [&](Span columns) {
        readout.multiply(output, readout_bias, decoded, count, columns);
      });
      add_squared_errors(totals, output, steps);
    }

    for (Index r = 0; r < group_.size; ++r) {
      const double mean = totals[r] / (group_.length[r] * D);
      p_.errors[group_.row[r] * p_.count + index_] = static_cast<T>(mean);
    }
  }

  // One step from the state `before` to the one `after`, with gates = start + before * recurrent.
  void advance(Index t, const Weights<T>& recurrent, Rows<T> gates, Rows<const T> start,
               Rows<T> before, Rows<T> after) const {
    const Index rows = group_.running_at(t);
    workers_.for_steps.split(4 * H, kPanelWidth<T>, [&](Span columns) {
      recurrent.multiply(gates, start, before, rows, columns, t);
    });
    workers_.for_steps.split(rows, 1, [&](Span part) {
      lstm_cell<T>(gates, cell_, after, part, H, [](Index) { return nullptr; });
    });
  }

  // `output` has the running rows of each of these steps in turn.
  void add_squared_errors(double* totals, Rows<T> output, Span steps) const {
    for (Index t = steps.first, row = 0; t < steps.end; ++t) {
      for (Index r = 0, rows = group_.running_at(t); r < rows; ++r, ++row) {
        Vec<T> squares{};
        for (Index u = 0; u < D; u += kLanes<T>) {
          const Vec<T> difference = load(output[row] + u) - load_part(x_.at(r, t), u, D);
          squares += difference * difference;
        }
        totals[r] += sum_lanes<T>(squares);
      }
    }
  }

  const Scoring<T>& p_;
  const Index index_;
  const RowGroup& group_;
  const Workers& workers_;
  const Sequences<const T> x_;
  const Usage usage_;
  const Index D, H;
  const RowBuffer<T> hidden_, cell_;
};

template <class T>
void score(const Scoring<T>& p, int threads) {
  if (p.count == 0) return;
  Workload mean{p.batch, 2 * p.steps, 0, 0, 1, p.count};  // The decoder doubles the steps.
  for (Index n = 0; n < p.count; ++n) {
    const Index H = p.autoencoders[n].hidden_size;
    mean.input_weights += p.input_size * 2 * H / p.count;
    mean.recurrent_weights += H * 4 * H / p.count;
  }
  with_workers<T>(mean, threads, [&](const Workers& workers) {
    workers.for_each_group(p, p.count, [&](Index index, const RowGroup& group) {
      Scorer<T>(p, index, group, workers).run();
    });
  });
}

}  // namespace
}  // namespace fastcl::cpu
