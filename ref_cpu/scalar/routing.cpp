#include "ref_cpu/scalar/formulas.hpp"
#include "ref_cpu/scalar/indexer.hpp"
#include "ref_cpu/scalar/scalar.hpp"

namespace step5::scalar {

// [experts] → [slots]. Of equal scores, the lower id comes first.
Rows apply(const TopExperts& op, const Rows& logits) {
  const std::vector<float> bias = op.bias.floats();
  Rows ids(logits.positions(), op.slots);
  for (Index row = 0; row < logits.size(); ++row) {
    std::vector<float> scores(logits.width());
    for (Index expert = 0; expert < logits.width(); ++expert) {
      scores[expert] = sigmoid(logits[row][expert]) + bias[expert];
      require_finite_score(scores[expert], logits.position(row));
    }
    std::vector<Index> experts = position_range(0, logits.width());
    std::ranges::stable_sort(experts, [&](Index a, Index b) { return scores[a] > scores[b]; });
    std::copy_n(experts.begin(), op.slots, ids[row].begin());
  }
  return ids;
}

// [experts], [slots] → [slots]. The bias is added and taken off again, which rounds twice.
Rows apply(const RouterWeights& op, const Rows& logits, const Rows& ids) {
  const std::vector<float> bias = op.bias.floats();
  Rows weights(ids.positions(), ids.width());
  for (Index row = 0; row < ids.size(); ++row) {
    float total = 0.0F;
    for (Index slot = 0; slot < ids.width(); ++slot) {
      const auto expert = static_cast<Index>(ids[row][slot]);
      weights[row][slot] = (sigmoid(logits[row][expert]) + bias[expert]) - bias[expert];
      total += weights[row][slot];
    }
    for (float& p : weights[row]) p = p / (total + 1e-20F) * op.scale;
  }
  return weights;
}

// [slots, hidden], [slots] → [hidden]
Rows apply(const RoutedSum& /*op*/, const Rows& outputs, const Rows& weights) {
  const Index hidden = outputs.width() / weights.width();
  Rows y(outputs.positions(), hidden);
  for (Index row = 0; row < y.size(); ++row) {
    for (Index i = 0; i < hidden; ++i) {
      float sum = 0.0F;
      for (Index slot = 0; slot < weights.width(); ++slot) {
        sum = fmaf(part(outputs[row], slot, hidden)[i], weights[row][slot], sum);
      }
      y[row][i] = bf(sum);
    }
  }
  return y;
}

}  // namespace step5::scalar
