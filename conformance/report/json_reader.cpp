#include "conformance/report/report.hpp"
#include "golden/region_alias.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/limits.hpp"

namespace step5 {
namespace {

template <class Read>
auto each_of(const JsonField& list, Read read) {
  std::vector<std::invoke_result_t<Read, const JsonField&>> items;
  items.reserve(list.list_size());
  for (Index i = 0; i < list.list_size(); ++i) items.push_back(read(list[i]));
  return items;
}

Index count_in(const JsonField& field) { return field.integer(0, limits::reported_count); }
std::string text_in(const JsonField& field) { return field.string(); }

/// Null stands for a number that is not finite.
double number_in(const JsonField& parent, const std::string& key) {
  return parent.has(key) ? parent[key].number() : NAN;
}

Verdict verdict_in(const JsonField& field) {
  for (const Verdict verdict :
       {Verdict::exact, Verdict::conformant, Verdict::approximate, Verdict::wrong}) {
    if (name_of(verdict) == field.string()) return verdict;
  }
  field.fail("a verdict");
}

const Fault* fault_in(const JsonField& field) {
  if (const Fault* fault = cause_named(field.string())) return fault;
  field.fail("a fault that this version knows");
}

Tap kind_in(const JsonField& field) {
  for (const Tap tap : every_tap()) {
    if (name_of(tap) == field.string()) return tap;
  }
  field.fail("a tap");
}

TapId tap_in(const JsonField& field, Index layers) {
  std::string name = field.string();
  resolve_region_alias(name);
  const std::optional<TapId> id = parse_tap(name, layers);
  if (!id) field.fail("a tap");
  return *id;
}

Measurement measurement_in(const JsonField& json) {
  return {json["name"].string(),
          json.has("index") ? std::optional(count_in(json["index"])) : std::nullopt,
          number_in(json, "expected"), number_in(json, "found"), number_in(json, "uncertainty")};
}

NoiseLevels levels_in(const JsonField& json) {
  const auto bin = [](const JsonField& each) {
    return each.value().is_null() ? -1 : each.number();
  };
  NoiseLevels levels{number_in(json, "share"), number_in(json, "error"),
                     each_of(json["error_by_position"], bin)};
  const JsonField smallest = json["smallest_seen"];
  if (!smallest.value().is_object()) smallest.fail("an object");
  for (const auto& entry : smallest.value().items()) {
    levels.smallest_seen[entry.key()] = number_in(smallest, entry.key());
  }
  return levels;
}

Finding finding_in(const JsonField& json, Index layers) {
  if (json["positions"].list_size() == 0) json["positions"].fail("at least one position");
  return {.id = tap_in(json["tap"], layers),
          .tap = json["tap"].string(),
          .verdict = verdict_in(json["verdict"]),
          .possible = each_of(json["possible"], verdict_in),
          .positions = each_of(json["positions"], count_in),
          .causes = each_of(json["causes"], fault_in),
          .on_top_of = each_of(json["on_top_of"], fault_in),
          .is_non_finite = json["non_finite"].boolean(),
          .element = each_of(json["element"], count_in),
          .expected = number_in(json, "expected"),
          .found = number_in(json, "found"),
          .bound = number_in(json, "bound"),
          .detail = json["detail"].string(),
          .relative_error = number_in(json, "relative_error"),
          .pattern = each_of(json["pattern"], text_in),
          .replayed_from = each_of(json["replayed_from"], text_in),
          .measured = json.has("measured") ? each_of(json["measured"], measurement_in)
                                           : std::vector<Measurement>()};
}

TapResult result_in(const JsonField& json, Index layers) {
  return {.id = tap_in(json["tap"], layers),
          .tap = json["tap"].string(),
          .verdict = verdict_in(json["verdict"]),
          .rows = count_in(json["rows"]),
          .across_gap = json["across_gap"].boolean(),
          .relative_error = number_in(json, "relative_error"),
          .share_differing = number_in(json, "share_differing"),
          .flips = count_in(json["flips"]),
          .weight_error = json.has("weight_error") ? std::optional(json["weight_error"].number())
                                                   : std::nullopt,
          .levels = json.has("noise") ? std::optional(levels_in(json["noise"])) : std::nullopt};
}

FaultTrial trial_in(const JsonField& json) {
  return {fault_in(json["fault"]),
          each_of(json["add"], kind_in),
          count_in(json["tries"]),
          json["ruled_out"].boolean(),
          json["behind_gap"].boolean(),
          json["lacks_weight"].boolean(),
          json.has("too_costly") && json["too_costly"].boolean(),
          json.has("ruled_out_across_gap") && json["ruled_out_across_gap"].boolean(),
          json.has("idle_across_gap") && json["idle_across_gap"].boolean()};
}

WeightError weight_error_in(const JsonField& json) {
  return {json["tensor"].string(), number_in(json, "relative_error"), json["implausible"].boolean(),
          json.has("detail") ? json["detail"].string() : "",
          json.has("cause") ? fault_in(json["cause"]) : nullptr};
}

}  // namespace

Report parse_json_report(std::string_view text, const std::string& origin) {
  const Json parsed = parse_json_object(text, origin);
  const JsonField json(parsed, origin);
  json.require_format("step5-check", report_version);

  const Index layers = count_in(json["model_layers"]);
  Report report{
      .model = json["model"].string(),
      .trace = json["trace"].string(),
      .tokens = count_in(json["tokens"]),
      .model_layers = layers,
      .verdict = verdict_in(json["verdict"]),
      .findings = each_of(json["findings"],
                          [&](const JsonField& each) { return finding_in(each, layers); }),
      .taps = each_of(json["taps"], [&](const JsonField& each) { return result_in(each, layers); }),
      .warnings = each_of(json["warnings"], text_in)};
  Verdict worst = Verdict::exact;
  for (const TapResult& tap : report.taps) worst = std::max(worst, tap.verdict);
  if (worst != report.verdict) json["verdict"].fail("that of the worst tap");

  report.skipped = each_of(json["skipped"], [&](const JsonField& each) {
    return SkippedTap{tap_in(each["tap"], layers), each["tap"].string(), count_in(each["rows"]),
                      each["lacks"].string()};
  });
  if (json.has("freedoms")) report.freedoms = each_of(json["freedoms"], text_in);
  if (json.has("sample")) report.sample = count_in(json["sample"]);
  if (json.has("profile")) {
    report.profile = json["profile"]["name"].string();
    report.declared = each_of(json["profile"]["declares"], text_in);
  }
  if (json.has("weights")) {
    report.weights = json["weights"]["path"].string();
    report.weight_errors = each_of(json["weights"]["errors"], weight_error_in);
    report.missing_weights = each_of(json["weights"]["missing"], text_in);
  }
  if (json.has("shard")) {
    const JsonField part = json["shard"];
    const Index count = part["count"].integer(1, max_shards);
    report.part = {{part["index"].integer(0, count - 1), count},
                   part["fingerprint"].string(),
                   each_of(part["trials"], trial_in)};
  }
  return report;
}

}  // namespace step5
