#include "conformance/oracle/oracle.hpp"

namespace step5::oracle {
namespace {

/// The ranks' parts are not in the trace. The squares of a product's terms add up to about the
/// mean square of its outputs.
double mean_square(std::span<const Uncertain> x) {
  double total = 0;
  for (const Uncertain& value : x) total += square(value.value);
  return total / static_cast<double>(x.size());
}

}  // namespace

Estimates apply(const ops::HeadGate& op, const Arithmetic& a, const Estimates& heads,
                const Estimates& gates) {
  const Index dim = heads.width() / gates.width();
  return for_each_row(heads.positions(), heads.width(), [&](Index row, std::span<Uncertain> y) {
    for (Index head = 0; head < gates.width(); ++head) {
      const Uncertain gate = op.enabled ? a.round(sigmoid(a.narrowed(gates[row][head])), bf16) : 1;
      for (Index i = head * dim; i < (head + 1) * dim; ++i) y[i] = a.narrowed(heads[row][i]) * gate;
    }
  });
}

Estimates apply(const ops::Add& op, const Arithmetic& a, const Estimates& x, const Estimates& y) {
  return for_each_row(x.positions(), x.width(), [&](Index row, std::span<Uncertain> sum) {
    const double squares = mean_square(x[row]) + mean_square(y[row]);
    for (Index i = 0; i < x.width(); ++i) {
      sum[i] = a.narrowed(x[row][i]) + a.narrowed(y[row][i]) * op.second_scale;
      // Each operand was rounded on each rank, and then their sum.
      sum[i] = sum[i].with_noise(2 * op.reduce.variance(sum[i].value, squares));
    }
  });
}

Estimates apply(const ops::SwiGlu& op, const Arithmetic& a, const Estimates& gate,
                const Estimates& up) {
  const auto silu = [&](double g) {
    if (op.clamps_before_silu) g = std::min(g, op.limit);
    return g * logistic(g);
  };
  const auto cap = [&](double x) { return std::min(x, op.limit); };
  const auto clamp = [&](double x) { return std::clamp(x, -op.limit, op.limit); };

  return for_each_row(gate.positions(), gate.width(), [&](Index row, std::span<Uncertain> y) {
    for (Index i = 0; i < gate.width(); ++i) {
      const Uncertain g = a.narrowed((op.swapped ? up : gate)[row][i]);
      const Uncertain u = a.narrowed((op.swapped ? gate : up)[row][i]);
      Uncertain active = through(silu, g);
      active = active.off_by(sigmoid_error * (std::abs(active.value) + std::abs(g.value) / 4));
      y[i] = through(cap, a.round(active, op.silu)) * through(clamp, u);
    }
  });
}

std::vector<Uncertain> router_affinities(const RouterScoring& scoring, const Arithmetic& a,
                                         std::span<const Uncertain> logits) {
  const double top = std::ranges::max(logits, {}, &Uncertain::value).value;
  std::vector<Uncertain> affinities;
  Sum total;
  for (const Uncertain& logit : logits) {
    affinities.push_back(scoring.softmax ? exp(logit - top) : sigmoid(a.narrowed(logit)));
    total.add(affinities.back());
  }
  const Uncertain divisor = scoring.softmax ? power(total.total(), -1) : 1;
  for (Uncertain& affinity : affinities) affinity = a.narrowed(affinity * divisor);
  return affinities;
}

Estimates apply(const ops::RouterWeights& op, const Arithmetic& a, const Estimates& logits,
                const Estimates& ids) {
  const std::vector<float> bias = op.scoring.bias.floats();
  return for_each_row(ids.positions(), ids.width(), [&](Index row, std::span<Uncertain> y) {
    const std::vector<Uncertain> affinities = router_affinities(op.scoring, a, logits[row]);
    Sum total;
    for (Index slot = 0; slot < ids.width(); ++slot) {
      const auto expert = static_cast<Index>(ids[row][slot]);
      const double shift = op.scoring.bias_format.round(bias[expert]);
      const Uncertain score = a.narrowed(affinities[expert] + shift);
      y[slot] = op.keeps_bias ? score : score - shift;
      total.add(y[slot]);
    }
    const Uncertain divisor = op.normalizes ? power(total.total() + 1e-20, -1) : 1;
    for (Uncertain& share : y) share = share * divisor * op.scale;
  });
}

Estimates apply(const ops::RoutedSum& op, const Arithmetic& a, const Estimates& outputs,
                const Estimates& weights) {
  const Index hidden = outputs.width() / weights.width();
  return for_each_row(outputs.positions(), hidden, [&](Index row, std::span<Uncertain> y) {
    double squares = 0;
    for (Index slot = 0; slot < weights.width(); ++slot) {
      squares += square(weights[row][slot].value) * mean_square(part(outputs[row], slot, hidden));
    }
    for (Index i = 0; i < hidden; ++i) {
      Sum sum;
      double partial = 0;  // an approximate port may keep the running sum in BF16
      for (Index slot = 0; slot < weights.width(); ++slot) {
        const Uncertain term = outputs[row][slot * hidden + i] * a.narrowed(weights[row][slot]);
        partial += term.value;
        const Uncertain running = a.narrowed(partial);
        sum.add(a.narrowed(term).off_by(running.reach));
      }
      // The slots' outputs in the trace were themselves rounded from the ranks' parts.
      y[i] = sum.total().with_noise(2 * op.reduce.variance(partial, squares));
      if (op.late_scale) y[i] = a.round(y[i] * (1 / *op.late_scale), bf16) * *op.late_scale;
    }
  });
}

}  // namespace step5::oracle
