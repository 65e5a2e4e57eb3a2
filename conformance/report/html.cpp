// The values for check.html. The page has no script: a cell of the map is a link to its details.
#include <fmt/format.h>

#include "conformance/report/page.hpp"
#include "conformance/report/report.hpp"

namespace step5 {
namespace {

constexpr const char* check_page =
#include "check.html.inc"
    ;

/// Colour is not the only sign.
Json cell_of(Verdict verdict, const std::string& id = "") {
  constexpr std::array<std::string_view, 4> marks{"=", "", "~", "✕"};
  return {{"verdict", name_of(verdict)}, {"mark", marks.at(static_cast<int>(verdict))}, {"id", id}};
}

void add_map(const Report& report, Json& page) {
  std::set<Tap> kinds;
  for (const TapResult& tap : report.taps) kinds.insert(tap.id.tap);
  const std::vector<Tap> columns = in_model_order(kinds);
  page["columns"] = names_of(columns);
  Json& layers = page["layers"];
  for (const TapResult& tap : report.taps) {
    const Stage stage = stage_of(tap.id);
    const std::string label = stage == Stage::prediction ? fmt::format("stage {}", *tap.id.mtp())
                              : stage == Stage::layers   ? fmt::format("layer {}", tap.id.layer)
                              : stage == Stage::input    ? "input"
                                                         : "output";
    if (layers.empty() || layers.back()["label"] != label) {
      layers.push_back({{"label", label}, {"cells", Json(columns.size(), Json::object())}});
    }
    layers.back()["cells"][std::ranges::find(columns, tap.id.tap) - columns.begin()] =
        cell_of(tap.verdict, tap.id.name());
  }
  for (const Verdict verdict :
       {Verdict::exact, Verdict::conformant, Verdict::approximate, Verdict::wrong}) {
    page["legend"].push_back(cell_of(verdict));
  }
}

Json details_of(const Report& report, const TapResult& tap) {
  std::string text = result_text(report, tap);
  text += fmt::format("  {} rows{}; relative error {:.1e}; {:.2f}% of elements differ; {} flips",
                      tap.rows, tap.across_gap ? ", across a gap" : "", tap.relative_error,
                      100 * tap.share_differing, tap.flips);
  if (tap.levels) {
    text += fmt::format("; noise is {:.2g}% of the update, and the median error {:.2g} times that",
                        100 * tap.levels->noise, tap.levels->error);
  }
  if (tap.weight_error) text += fmt::format("; its weights change it by {:.1e}", *tap.weight_error);
  return {{"verdict", name_of(tap.verdict)}, {"id", tap.id.name()}, {"text", text}};
}

Json drift_of(const LayerDrift& layer) {
  // Five decades, from 1e-5 to 1.
  const auto width = [](double error) {
    return error > 0 ? std::lround(std::clamp(20 * (std::log10(error) + 5), 0.0, 100.0)) : 0;
  };
  return {{"layer", layer.layer},
          {"own", fmt::format("{:.1e}", layer.own)},
          {"inherited", fmt::format("{:.1e}", layer.inherited)},
          {"own_width", width(layer.own)},
          {"inherited_width", width(layer.inherited)}};
}

Json coverage_of(const Report& report) {
  if (!report.blind_spots) return nullptr;
  Json coverage{{"sensitivity", sensitivity_text(report)},
                {"has_spots", !report.blind_spots->empty()}};
  for (const BlindSpot& spot : *report.blind_spots) {
    coverage["spots"].push_back({{"fault", spot.fault->id},
                                 {"reason", spot.reason},
                                 {"add", fmt::to_string(fmt::join(names_of(spot.add), ", "))}});
  }
  return coverage;
}

}  // namespace

std::string html_report(const Report& report, Verdict required) {
  Json page{{"verdict", name_of(report.verdict)},
            {"outcome", passes(report, required) ? "Passed" : "Failed"},
            {"required", name_of(required)},
            {"thin", report.verdict <= required ? thin_coverage_text(report) : ""},
            {"trace", report.trace},
            {"model", report.model},
            {"tap_count", report.taps.size()},
            {"tokens", report.tokens},
            {"warnings", report.warnings},
            {"terms", terms_text(report, false)},
            {"first", report.first() != nullptr ? finding_text(*report.first()) : ""},
            {"picture", noise_picture(report)},
            {"has_drift", !report.drift.empty()},
            {"coverage", coverage_of(report)}};
  add_map(report, page);
  for (const LayerDrift& layer : report.drift) page["drift"].push_back(drift_of(layer));
  for (const TapResult& tap : report.taps) page["details"].push_back(details_of(report, tap));
  return fill_page(check_page, page);
}

}  // namespace step5
