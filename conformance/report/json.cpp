#include "ref_cpu/base/json.hpp"

#include "conformance/report/json_values.hpp"

namespace step5 {
namespace {

template <class Items, class Convert>
OrderedJson list_of(const Items& items, Convert convert) {
  OrderedJson list = OrderedJson::array();
  for (const auto& item : items) list.push_back(convert(item));
  return list;
}

constexpr auto by_name = [](auto value) { return name_of(value); };

OrderedJson layer_of(TapId id) {
  return stage_of(id) == Stage::layers ? OrderedJson(id.layer) : nullptr;
}

template <class Value>
OrderedJson or_null(const std::optional<Value>& value) {
  return value ? OrderedJson(*value) : nullptr;
}

OrderedJson measurement_json(const Measurement& measured) {
  return {{"name", measured.name},
          {"index", or_null(measured.index)},
          {"expected", measured.expected},
          {"found", measured.found},
          {"uncertainty", measured.uncertainty}};
}

OrderedJson levels_json(const std::optional<NoiseLevels>& levels) {
  if (!levels) return nullptr;
  const auto bin = [](double error) { return error < 0 ? nullptr : OrderedJson(error); };
  return {{"share", levels->noise},
          {"error", levels->error},
          {"error_by_position", list_of(levels->by_position, bin)},
          {"smallest_seen", levels->smallest_seen}};
}

OrderedJson finding_json(const Finding& finding) {
  const Fault* cause = finding.causes.empty() ? nullptr : finding.causes.front();
  return {{"tap", finding.tap},
          {"position", finding.positions.front()},
          {"cause", cause != nullptr ? OrderedJson(cause->id) : nullptr},
          {"verdict", name_of(finding.verdict)},
          {"possible", list_of(finding.possible, by_name)},
          {"layer", layer_of(finding.id)},
          {"causes", list_of(finding.causes, [](const Fault* fault) { return fault->id; })},
          {"on_top_of", list_of(finding.on_top_of, [](const Fault* fault) { return fault->id; })},
          {"fix", cause != nullptr ? OrderedJson(cause->fix) : nullptr},
          {"non_finite", finding.is_non_finite},
          {"element", finding.element},
          {"expected", finding.expected},
          {"found", finding.found},
          {"bound", finding.bound},
          {"detail", finding.detail},
          {"relative_error", finding.relative_error},
          {"measured", list_of(finding.measured, measurement_json)},
          {"pattern", finding.pattern},
          {"replayed_from", finding.replayed_from},
          {"positions", finding.positions}};
}

OrderedJson part_json(const ReportPart& part) {
  const auto trial = [](const FaultTrial& each) {
    return OrderedJson{{"fault", each.fault->id},
                       {"add", list_of(each.add, by_name)},
                       {"tries", each.tries},
                       {"ruled_out", each.ruled_out},
                       {"behind_gap", each.behind_gap},
                       {"lacks_weight", each.lacks_weight},
                       {"too_costly", each.too_costly},
                       {"ruled_out_across_gap", each.ruled_out_across_gap},
                       {"idle_across_gap", each.idle_across_gap}};
  };
  return {{"index", part.shard.index},
          {"count", part.shard.count},
          {"fingerprint", part.fingerprint},
          {"trials", list_of(part.trials, trial)}};
}

/// A gap hides small errors of any class; only equal bits leave nothing open.
std::vector<Verdict> possible_verdicts(const Report& report) {
  const bool has_gaps = std::ranges::any_of(report.taps, &TapResult::across_gap);
  std::vector<Verdict> verdicts{report.verdict};
  for (const Verdict worse : {Verdict::approximate, Verdict::wrong}) {
    if (has_gaps && report.verdict != Verdict::exact && worse > report.verdict)
      verdicts.push_back(worse);
  }
  return verdicts;
}

}  // namespace

OrderedJson weight_error_json(const WeightError& error) {
  return {{"tensor", error.tensor},
          {"relative_error", error.relative_error},
          {"implausible", error.is_implausible},
          {"cause", error.cause != nullptr ? OrderedJson(error.cause->id) : nullptr},
          {"detail", error.is_implausible ? OrderedJson(error.detail) : nullptr}};
}

std::string json_report(const Report& report, Verdict required) {
  const auto tap = [&](const TapResult& each) {
    return OrderedJson{{"tap", each.tap},
                       {"layer", layer_of(each.id)},
                       {"verdict", name_of(each.verdict)},
                       {"rows", each.rows},
                       {"across_gap", each.across_gap},
                       {"relative_error", each.relative_error},
                       {"share_differing", each.share_differing},
                       {"flips", each.flips},
                       {"weight_error", or_null(each.weight_error)},
                       {"noise", levels_json(each.levels)}};
  };
  const auto skipped = [&](const SkippedTap& each) {
    return OrderedJson{{"tap", each.tap},
                       {"layer", layer_of(each.id)},
                       {"rows", each.rows},
                       {"lacks", each.lacks}};
  };
  const OrderedJson profile{{"name", report.profile}, {"declares", report.declared}};
  const OrderedJson weights{{"path", report.weights},
                            {"errors", list_of(report.weight_errors, weight_error_json)},
                            {"missing", report.missing_weights}};
  const auto drift = [](const LayerDrift& each) {
    return OrderedJson{{"layer", each.layer},
                       {"own", each.own},
                       {"inherited", each.inherited},
                       {"total", each.total}};
  };
  const auto spot = [](const BlindSpot& each) {
    return OrderedJson{
        {"fault", each.fault->id}, {"reason", each.reason}, {"add", names_of(each.add)}};
  };

  OrderedJson json{
      {"format", "step5-check"},
      {"version", report_version},
      {"verdict", name_of(report.verdict)},
      {"first", report.first() != nullptr ? finding_json(*report.first()) : nullptr},
      {"passed", passes(report, required)},
      {"required", name_of(required)},
      {"possible", list_of(possible_verdicts(report), by_name)},
      {"model", report.model},
      {"trace", report.trace},
      {"tokens", report.tokens},
      {"model_layers", report.model_layers},
      {"sample", or_null(report.sample)},
      {"shard", report.part ? part_json(*report.part) : nullptr},
      {"profile", report.profile.empty() && report.declared.empty() ? nullptr : profile},
      {"weights", report.weights.empty() ? nullptr : weights},
      {"skipped", list_of(report.skipped, skipped)},
      {"warnings", report.warnings},
      {"findings", list_of(report.findings, finding_json)},
      {"coverage", report.blind_spots
                       ? OrderedJson{{"not_ruled_out", list_of(*report.blind_spots, spot)},
                                     {"smallest_seen", smallest_seen(report)},
                                     {"wrong_functions", wrong_functions(report).applicable},
                                     {"ruled_out", wrong_functions(report).ruled_out},
                                     {"required", report.required_coverage}}
                       : nullptr},
      {"drift", list_of(report.drift, drift)},
      {"taps", list_of(report.taps, tap)}};
  if (!report.freedoms.empty()) json["freedoms"] = report.freedoms;
  return to_text(json);
}

}  // namespace step5
