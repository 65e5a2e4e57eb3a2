// How experts and regions are chosen.
#pragma once

#include "conformance/noise/choices.hpp"
#include "conformance/noise/steps.hpp"
#include "conformance/oracle/choice.hpp"

namespace step5::noise {

/// A choice's recipe, in the terms that experts and regions have in common.
class Rules {
 public:
  explicit Rules(const oracle::Recipe& recipe)
      : routing_(std::get_if<oracle::ops::TopExperts>(&recipe.op)),
        regions_(std::get_if<oracle::ops::SelectRegions>(&recipe.op)) {
    if (routing_ == nullptr) return;
    bias_ = routing_->scoring.bias.floats();
    const fp32::Rounding rounding = rounding_of(routing_->scoring.bias_format);
    for (float& bias : bias_) bias = routing_->uses_bias ? rounding(bias) : 0;
  }

  bool is_routing() const { return routing_ != nullptr; }
  Index contests() const { return is_routing() ? 1 : regions_->indexer.heads.groups; }
  Index places() const { return is_routing() ? routing_->slots : regions_->indexer.topk; }
  Index candidates(Index position) const {
    return is_routing() ? std::ssize(bias_) : position / regions_->indexer.region;
  }

  /// The candidates' logits, or their scores.
  std::vector<float> inputs(std::span<const float> row, Index position) const {
    std::vector<float> own = of_candidates(row, position);
    for (float& x : own) x = is_margin(x) ? 0 : x;
    return own;
  }

  /// How much noise it takes before ReLU lets each score move at all.
  std::vector<float> margins(std::span<const float> row, Index position) const {
    std::vector<float> own = of_candidates(row, position);
    for (float& x : own) x = is_margin(x) ? -x / fp32::margin_unit : 0;
    return own;
  }

  std::vector<float> scores(std::vector<float> inputs) const {
    if (is_routing()) inputs = affinities_of(routing_->scoring, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const float x = inputs[i];
      inputs[i] = is_routing() ? x + bias_[i] : regions_->by_magnitude ? std::abs(x) : x;
    }
    return inputs;
  }

  bool has_free_ties() const { return !is_routing() && regions_->has_free_ties; }

  /// Where ties are free, a noisy rerun puts the zeros in an order of its own.
  std::vector<float> with_ties_broken(std::vector<float> scores, std::uint32_t seed) const {
    for (int i = 0; has_free_ties() && i < std::ssize(scores); ++i) {
      if (scores[i] == 0)
        scores[i] = 0x1p-120F * fp32::jitter(seed, i, static_cast<float>(scores.size()));
    }
    return scores;
  }

  /// Of a score by its input.
  float slope(Index candidate, float score) const {
    return is_routing() ? (score - bias_[candidate]) * (1 - score + bias_[candidate]) : 1;
  }

  Members winners(std::vector<float> scores) const {
    for (float& score : scores) score = std::isnan(score) ? -HUGE_VALF : score;
    const Index count = std::ssize(scores) / contests();
    const Index kept = std::min(places(), count);
    const bool ties_to_higher = !is_routing() && regions_->ties_to_higher;
    Members members(scores.size());
    for (Index first = 0; first < std::ssize(scores); first += count) {
      Positions order = position_range(first, first + count);
      std::ranges::nth_element(order, order.begin() + kept, [&](Index a, Index b) {
        return scores[a] != scores[b] ? scores[a] > scores[b] : (ties_to_higher ? a > b : a < b);
      });
      for (Index place = 0; place < kept; ++place) members[order[place]] = 1;
    }
    return members;
  }

  void write(const Members& members, Index position, std::span<float> row) const {
    const Index count = candidates(position);
    for (Index i = 0, slot = 0; i < std::ssize(members); ++i) {
      if (members[i] == 0) continue;
      is_routing() ? row[slot++] = static_cast<float>(i)
                   : row[i / count * regions_->regions + i % count] = 1;
    }
    for (Index group = 0; !is_routing() && group < contests(); ++group) {
      row[group * regions_->regions + count] = 1;
    }
  }

 private:
  bool is_margin(float x) const {
    return !is_routing() && x < 0 && x > -0x1p20F * fp32::margin_unit;
  }

  std::vector<float> of_candidates(std::span<const float> row, Index position) const {
    std::vector<float> own;
    for (Index contest = 0; contest < contests(); ++contest) {
      const auto all = part(row, contest, std::ssize(row) / contests());
      own.insert(own.end(), all.begin(), all.begin() + candidates(position));
    }
    return own;
  }

  const oracle::ops::TopExperts* routing_;
  const oracle::ops::SelectRegions* regions_;
  std::vector<float> bias_;
};

}  // namespace step5::noise
