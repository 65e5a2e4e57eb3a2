#include "conformance/noise/freedom_fit.hpp"

#include <fmt/core.h>

#include "conformance/noise/assessment.hpp"
#include "conformance/noise/pair_turns.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5::noise {
namespace {

/// A row is nearer to either reading with even odds if neither is the port's. A fair coin is this
/// far off 6 times in 100,000.
constexpr double telling_deviations = 4;
constexpr Index rows_for_an_offset = 16;
/// A shift by one position leaves 10% or more, and roundings or 8-bit inputs under 1%.
constexpr double most_left_by_offset = 0.05;

class FreedomSearch {
 public:
  FreedomSearch(const Evidence& evidence, const Demand& targets,
                const std::shared_ptr<fp32::Machine>& machine)
      : evidence_(evidence),
        graph_(evidence.graph()),
        targets_(targets),
        bench_(machine),
        rerunner_(evidence, bench_) {}

  FreedomFit run() {
    if (graph_.model().config.is_tower()) {
      const auto angles = [&] {
        return decide(&Freedoms::keeps_fp32_angles, "RoPE's angles", "rounded to BF16",
                      "kept in FP32");
      };
      const auto biases = [&] {
        return decide(&Freedoms::rounds_before_bias, "biases", "added before a product is rounded",
                      "added after a product is rounded");
      };
      // Across a gap, a wrong guess at one hides the other.
      found_.remarks = {angles(), biases()};
      if (found_.freedoms.rounds_before_bias) found_.remarks = {angles(), biases()};
      std::erase(found_.remarks, "");
    }
    for (Index stage = 0; stage < graph_.model().config.stages; ++stage) find_offset(stage);
    return found_;
  }

 private:
  static Variant variant_of(const Freedoms& freedoms) {
    return {every_tap(), [=](oracle::Recipe& recipe, const Site& site) {
              return freedoms.apply(recipe, site.id);
            }};
  }

  /// Shows a study of the rows, without noise, unless that needs a weight that was not given.
  void study_rows(NodeId target, const Positions& rows, const std::function<void(Study&)>& look) {
    const Variant so_far = variant_of(found_.freedoms);
    try {
      Ancestry ancestry(rerunner_);
      ancestry.expect({{target, rows}});
      const Gap gap(rerunner_, ancestry, target, rows);
      ancestry.advance_to(gap.first);
      Study study(gap, {{{&so_far}}}, 0);
      study.measure(rows);
      look(study);
    } catch (const MissingWeight&) {
      return;  // the check reports the tap as skipped
    }
  }

  /// At the first tap that depends on the freedom, by the number of rows that each reading is
  /// nearer to.
  /// Returns the remark, which is empty if no tap does.
  std::string decide(bool Freedoms::*freedom, std::string_view what, std::string_view usual,
                     std::string_view other) {
    found_.freedoms.*freedom = false;
    Freedoms alone;
    alone.*freedom = true;
    const Variant reading = variant_of(alone);
    const auto is_edited = [&](NodeId node) {
      return reading.recipe_for(graph_, node).has_value();
    };
    for (const auto& [target, all] : targets_) {
      const Positions usable = shared(all, rerunner_.port().usable(target));
      if (usable.empty()) continue;
      const Positions rows = witness_rows(usable);
      if (!is_edited(target) && std::ranges::none_of(rerunner_.gaps_before(target, rows), is_edited,
                                                     &Demand::value_type::first))
        continue;

      double lead = 0;
      double told = 0;
      study_rows(target, rows, [&](Study& study) {
        std::vector<Rerun> child{study.family().base().child({{&reading}})};
        const std::vector<double> before = study.distances(study.family().base(), rows);
        study.run_children(child, {rows}, [&](Index, Rerun& rerun) {
          const std::vector<double> after = study.distances(rerun, rows);
          for (std::size_t row = 0; row < rows.size(); ++row) {
            told += after[row] != before[row] ? 1 : 0;
            lead += after[row] < before[row] ? 1 : after[row] > before[row] ? -1 : 0;
          }
        });
      });
      found_.freedoms.*freedom = lead > 0;
      const bool is_told = std::abs(lead) > telling_deviations * std::sqrt(told);
      return is_told
                 ? fmt::format("{} are {}", what, lead > 0 ? other : usual)
                 : fmt::format("{} may be {} or {}: the trace does not tell", what, usual, other);
    }
    return "";
  }

  void find_offset(Index stage) {
    std::optional<Index>& offset = found_.freedoms.stage_offsets[stage];
    for (const Tap tap : {Tap::k_rope, Tap::q_rope}) {
      const NodeId node = graph_.find({first_stage_layer + stage, tap});
      const Positions& usable = rerunner_.port().usable(node);
      if (usable.empty() || offset) continue;
      offset = 0;
      const Positions direct = evidence_.rows_with_inputs(node, usable);
      const Positions rows = sample(direct.empty() ? usable : direct, rows_for_an_offset);
      if (!is_needed(node)) continue;
      study_rows(node, rows, [&](Study& study) {
        PairTurns turns(std::get<oracle::ops::Norm>(graph_[node].recipe.op));
        turns.add(study.predicted(rows).values(), evidence_.tap(node)->read(rows).values());
        const double best = turns.offset_near(0);
        if (turns.squared_error(best) < most_left_by_offset * turns.squared_error(0))
          offset = std::lround(best);
      });
      if (offset != 0)
        found_.remarks.push_back(
            fmt::format("prediction stage {} adds {} to its positions", stage, *offset));
    }
  }

  /// The weights of a stage that is not judged may be absent.
  bool is_needed(NodeId node) const {
    const auto next = targets_.lower_bound(graph_.start_of_layer(graph_[node].id.layer));
    return next != targets_.end() && (graph_[next->first].id.layer == graph_[node].id.layer ||
                                      evidence_.gaps_before(targets_).contains(
                                          graph_.find({graph_[node].id.layer, Tap::out})));
  }

  const Evidence& evidence_;
  const Graph& graph_;
  const Demand& targets_;
  Workbench bench_;
  Rerunner rerunner_;
  FreedomFit found_;
};

}  // namespace

FreedomFit fit_freedoms(const Evidence& evidence, const Demand& targets,
                        const std::shared_ptr<fp32::Machine>& machine) {
  return FreedomSearch(evidence, targets, machine).run();
}

}  // namespace step5::noise
