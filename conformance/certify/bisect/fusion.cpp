#include "conformance/certify/bisect/fusion.hpp"

#include <fmt/core.h>

#include "conformance/certify/bisect/plan.hpp"

namespace step5::certify {
namespace {

constexpr Index runs_kept_for_shrinking = 2;

/// Tries groups of taps, and halves those that change the coarse bits.
class Sieve {
 public:
  Sieve(Prober& prober, const Observation& coarse)
      : prober_(prober), coarse_(coarse), best_(coarse), gap_(coarse.gap_before(*coarse.finding)) {
    const Index layer = coarse.finding->id.layer;
    if (layer + 1 < std::ssize(coarse.model.layers)) best_.asked.last_layer = layer;
    std::erase_if(best_.asked.taps, [&](TapId id) { return id.layer > layer; });
    sift({gap_.begin(), gap_.end()}, true);
  }

  const Observation& best() const { return best_; }
  const std::set<TapId>& bypassing() const { return bypassing_; }

 private:
  /// Returns whether the whole group proved harmless.
  bool sift(std::vector<TapId> group, bool is_known_to_change) {
    // Taps outside what is left of the gap can tell nothing more.
    if (std::erase_if(group, [&](TapId id) { return !gap_.contains(id); }) > 0) {
      is_known_to_change = false;
    }
    if (group.empty()) return false;
    if (!is_known_to_change) {
      if (prober_.runs_left() <= runs_kept_for_shrinking) return false;
      if (is_harmless(group)) return true;
    }
    if (group.size() == 1) {
      bypassing_.insert(group.front());
      return false;
    }
    const auto middle = group.begin() + std::ssize(group) / 2;
    const bool first_half_is_harmless = sift({group.begin(), middle}, false);
    sift({middle, group.end()}, first_half_is_harmless);
    return false;
  }

  Positions layers_from(Index first) const {
    Positions layers = united(layers_of(coarse_.model.config), {std::ssize(coarse_.model.layers)});
    std::erase_if(layers,
                  [&](Index layer) { return layer < first || layer > coarse_.finding->id.layer; });
    return layers;
  }

  bool is_harmless(const std::vector<TapId>& group) {
    Sequence sequence = best_.asked;
    want_taps(sequence, {group.begin(), group.end()});
    const std::string asked =
        group.front().name() +
        (group.size() > 1 ? fmt::format(" to {}", name_of(group.back().tap)) : "");
    const std::optional<Observation> seen =
        prober_.observe("fused", "also " + asked, sequence, layers_from(group.front().layer));
    if (!seen) return false;
    if (first_change(*coarse_.trace, *seen->trace, results_among(sequence.taps))) {
      prober_.remark("; the layer outputs changed");
      return false;
    }
    if (!seen->finding) return false;
    best_ = *seen;
    gap_ = best_.gap_before(*best_.finding);
    return true;
  }

  Prober& prober_;
  const Observation& coarse_;
  Observation best_;
  std::set<TapId> gap_;
  std::set<TapId> bypassing_;
};

}  // namespace

Observation narrow_fused_span(Prober& prober, const Observation& coarse,
                              Bisection::Bypass& bypass) {
  const Sieve sieve(prober, coarse);
  const Finding& finding = *sieve.best().finding;
  bypass = {finding.replayed_from, finding.tap, sieve.bypassing()};
  return sieve.best();
}

}  // namespace step5::certify
