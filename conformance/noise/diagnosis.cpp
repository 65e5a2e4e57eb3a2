#include "conformance/noise/diagnosis.hpp"

#include <fmt/format.h>

#include "conformance/noise/inquiry.hpp"
#include "conformance/noise/limits.hpp"
#include "conformance/noise/roughness.hpp"

namespace step5::noise {
namespace {

constexpr Index most_mild_causes = 2;
constexpr Index most_parts_listed = 2;

std::vector<Suspect> other_suspects(const Gap& gap) {
  std::vector<Suspect> suspects;
  for (const Fault& fault : catalogue()) {
    for (const Variant& form : fault.variants) {
      if (fault.verdict == Verdict::wrong && &form == &fault.variants.front()) continue;
      if (gap.is_touched_by({{&form}})) suspects.push_back({&fault, {{&form}}});
    }
  }
  return suspects;
}

/// A port that sums one expert too few loses the last, in the order that it keeps them in.
std::vector<Suspect> lost_experts(const Gap& gap) {
  const Graph& graph = gap.rerunner.graph();
  const auto is_computed = [&](Index layer, Tap tap) {
    return std::ranges::count(gap.nodes, TapId{layer, tap},
                              [&](NodeId node) { return graph[node].id; }) > 0;
  };
  const Index layer = graph[gap.target].id.layer;
  if (!is_computed(layer, Tap::router_ids) || !is_computed(layer, Tap::routed_out)) return {};
  std::vector<Suspect> suspects;
  for (const Gain::Last last : {Gain::Last::by_score, Gain::Last::by_weight}) {
    const Gain gain{
        .node = graph.find({layer, Tap::routed_out}), .input = 1, .factor = 0, .last = last};
    suspects.push_back({nullptr, {{}, {gain}}});
  }
  return suspects;
}

class Diagnoser {
 public:
  Diagnoser(const Gap& gap, const Positions& rows) : gap_(gap), rows_(rows) {}

  Diagnosis run(const Edits& given, const Assessment& failure) {
    const Supposition supposed{given};
    Inquiry inquiry(gap_, supposed, rows_, failure);
    const bool is_explained = explain_as_wrong(inquiry, failure);
    if (is_explained && !is_slight_factor()) return found_;

    const bool may_go_on = std::ssize(found_.on_top_of) < most_mild_causes;
    const std::vector<Suspect> causes =
        may_go_on ? inquiry.causes_among(other_suspects(gap_)) : std::vector<Suspect>();
    if (causes.empty()) return is_explained ? found_ : allowing_for_precision(given, failure);
    found_.measured.clear();
    found_.notes.clear();
    name(causes);
    if (found_.verdict == Verdict::wrong) return found_;

    // A cause is confirmed on a sample of the rows, and a mild one must not excuse the others.
    const Edits milder = given.with(causes.front().edits);
    const Assessment rest = assess(gap_, {milder}, rows_);
    if (rest.failing().empty()) return found_;
    Diagnosis mild = found_;
    found_ = {.on_top_of = mild.on_top_of};
    found_.on_top_of.push_back(causes.front().fault);
    return run(milder, rest).verdict == Verdict::wrong || !found_.causes.empty() ? found_ : mild;
  }

 private:
  /// Where a head attends to one value, quantising that value can scale the head by this much.
  bool is_slight_factor() const {
    return found_.causes.empty() && found_.measured.size() == 1 &&
           found_.measured[0].expected == 1 && std::abs(found_.measured[0].found - 1) < 0x1p-4;
  }

  /// By a wrong function, a factor on one part, or the value of a parameter.
  bool explain_as_wrong(Inquiry& inquiry, const Assessment& failure) {
    found_.verdict = Verdict::wrong;
    found_.rows = failure.failing();
    found_.measured.clear();
    found_.notes.clear();
    if (const Lead* lead = inquiry.faint_cause()) {
      name({lead->suspect}, lead->estimate);
      return true;
    }
    std::vector<Suspect> suspects = wrong_suspects(gap_);
    std::ranges::copy(lost_experts(gap_), std::back_inserter(suspects));
    std::vector<Suspect> causes = inquiry.causes_among(suspects);
    inquiry.add_rules_of_choice(suspects, causes);
    if (!causes.empty() && note_parameter(inquiry.parameter_in_place_of(causes.front())))
      return true;
    if (!causes.empty()) name(causes);
    if (failure.scaled_parts.empty())
      return !causes.empty() || note_parameter(inquiry.parameter_beside(nullptr));

    Measurement measured;
    const bool is_all = inquiry.measure(failure.scaled_parts.front(), measured);
    if (is_all) found_.measured.push_back(measured);
    if (!causes.empty()) return true;
    if (is_all) {
      std::vector<Suspect> forms = other_suspects(gap_);
      std::erase_if(forms, [&](const Suspect& each) {
        return each.fault->verdict != Verdict::wrong ||
               !gap_.rerunner.is_edited(each.edits, failure.scaled_parts.front().gain->node);
      });
      if (const std::vector<Suspect> same = inquiry.causes_among(forms); !same.empty()) name(same);
      if (failure.oversized.empty()) found_.rows = failure.scaled_parts.front().rows;
      found_.notes.emplace_back("the measured factor leaves no more than noise");
      return true;
    }
    if (note_parameter(inquiry.parameter_beside(nullptr))) return true;
    list_scaled_parts(failure);
    return false;
  }

  bool note_parameter(const std::optional<ParameterFit>& fit) {
    if (!fit) return false;
    found_.measured.push_back(step5::measurement_of(*fit));
    found_.notes.emplace_back("the measured value leaves no more than noise");
    return true;
  }

  /// Where no one factor is the whole error, the clearest part of each kind still narrows it down.
  /// A head or an expert is listed only if it stands out from the others.
  void list_scaled_parts(const Assessment& failure) {
    for (const PartFactor& part : failure.scaled_parts) {
      const auto is_rival = [&](const PartFactor& other) {
        return &other != &part && other.name == part.name &&
               3 * other.deviations() > part.deviations();
      };
      if (std::ssize(found_.measured) == most_parts_listed) break;
      if (std::ranges::none_of(failure.scaled_parts, is_rival)) {
        found_.measured.push_back(measurement_of(part, 1, part.estimate));
      }
    }
    if (!found_.measured.empty())
      found_.notes.emplace_back("no one factor accounts for all of the error");
  }

  void name(const std::vector<Suspect>& causes, const Estimate& share = {1, 0, 0}) {
    const Suspect& best = causes.front();
    found_.verdict = best.fault != nullptr ? best.fault->verdict : Verdict::wrong;
    for (const Suspect& cause : causes) {
      if (cause.fault != nullptr) found_.causes.push_back(cause.fault);
    }
    best.fault != nullptr ? measure_parameters(best) : measure_loss(best, share);
  }

  /// In the first op that has any.
  void measure_parameters(const Suspect& cause) {
    const Graph& graph = gap_.rerunner.graph();
    for (const NodeId node : gap_.nodes) {
      const auto faulty = cause.edits.faults.front()->recipe_for(graph, node);
      if (!faulty) continue;
      const auto changes = parameters_changed(graph[node].id.tap, graph[node].recipe, *faulty);
      for (const ParameterFit& each : changes)
        found_.measured.push_back(step5::measurement_of(each));
      if (!changes.empty()) return;
    }
  }

  void measure_loss(const Suspect& suspect, const Estimate& share) {
    const Gain& gain = suspect.edits.gains.front();
    const std::string name =
        gain.last ? fmt::format("expert with each token's lowest {}",
                                gain.last == Gain::Last::by_score ? "score" : "weight")
                  : fmt::format("last block of {} inputs to {}", gain.end - gain.first,
                                name_of(gap_.rerunner.graph()[gain.node].id.tap));
    found_.measured.push_back(
        {name, {}, 1, 1 - share.share, std::max(share.error, limits::ruled_out_error)});
  }

  /// `approximate` if coarser arithmetic gives an error of this size, and the port's has no
  /// direction and stands out nowhere.
  Diagnosis allowing_for_precision(const Edits& given, const Assessment& strict) {
    const Supposition loose{given, true, earned_roughness(gap_, given, rows_, strict)};
    const Assessment failure = assess(gap_, loose, rows_);
    if (failure.failing().empty()) {
      return found_ = {Verdict::approximate, strict.failing(), {}, found_.on_top_of};
    }
    if (loose.roughness > 0 || !failure.directions.leads.empty()) {
      const Diagnosis before = found_;
      Inquiry inquiry(gap_, loose, rows_, failure);
      if (explain_as_wrong(inquiry, failure)) return found_;
      if (found_.measured.empty()) found_ = before;
    }
    found_.rows = failure.failing();
    for (const Lead& lead : failure.directions.leads) note(lead);
    return found_;
  }

  void note(const Lead& lead) {
    if (lead.suspect.fault == nullptr) return measure_loss(lead.suspect, lead.estimate);
    found_.notes.push_back(fmt::format("the error holds {:.2f} ± {:.2f} of what {} would do",
                                       lead.estimate.share, lead.estimate.error,
                                       lead.suspect.fault->id));
  }

  const Gap& gap_;
  const Positions& rows_;
  Diagnosis found_;
};

}  // namespace

Diagnosis diagnose(const Gap& gap, const Edits& given, const Positions& rows,
                   const Assessment& failure) {
  return Diagnoser(gap, rows).run(given, failure);
}

}  // namespace step5::noise
