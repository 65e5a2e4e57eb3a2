#include <fmt/format.h>

#include <set>

#include "conformance/faults/parameters.hpp"
#include "conformance/report/report.hpp"
#include "ref_cpu/base/ranges.hpp"

namespace step5 {
namespace {

constexpr std::size_t findings_shown = 3;
constexpr std::size_t ids_shown = 6;

std::string line(std::string_view label, std::string_view text) {
  return fmt::format("  {:<9}{}\n", label, text);
}

std::string causes_of(const Finding& finding) {
  std::vector<std::string_view> ids;
  for (const Fault* fault : finding.causes) ids.push_back(fault->id);
  return fmt::format("{}", fmt::join(ids, " or "));
}

/// A fault recurs in every layer, so findings are grouped by cause, or else by tap.
std::string findings_text(const Report& report, bool verbose) {
  std::vector<std::vector<const Finding*>> groups;
  std::map<std::pair<std::string, Verdict>, std::size_t> group_of;
  for (const Finding& finding : report.findings) {
    const std::string key =
        finding.causes.empty() ? std::string(name_of(finding.id.tap)) : causes_of(finding);
    const auto [entry, is_new] = group_of.emplace(std::pair(key, finding.verdict), groups.size());
    if (is_new || verbose) groups.emplace_back();
    (verbose ? groups.back() : groups[entry->second]).push_back(&finding);
  }
  std::ranges::stable_sort(groups, std::greater(),
                           [](const auto& g) { return g.front()->verdict; });

  std::string text;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    if (i == findings_shown && !verbose) {
      return text + fmt::format("\n{} more kinds of finding: see --verbose, --json or --html.\n",
                                groups.size() - i);
    }
    text += "\n" + finding_text(*groups[i].front());
    if (groups[i].size() == 1) continue;
    text += line("also",
                 fmt::format("at {} later taps, next {}", groups[i].size() - 1, groups[i][1]->tap));
  }
  return text;
}

std::string coverage_text(const Report& report, bool verbose) {
  const std::vector<BlindSpot>& spots = *report.blind_spots;
  if (spots.empty()) return "\nCoverage: any catalogued fault would have shown.\n";
  std::map<std::string, std::vector<std::string_view>> by_reason;
  std::set<Tap> missing;
  for (const BlindSpot& spot : spots) {
    by_reason[spot.reason].push_back(spot.fault->id);
    missing.insert(spot.add.begin(), spot.add.end());
  }
  std::string text = fmt::format(
      "\nCoverage: {} of the {} catalogued faults that this model can have might not have shown.\n",
      spots.size(), report.applicable.size());
  for (const auto& [reason, ids] : by_reason) {
    const std::size_t count = verbose ? ids.size() : std::min(ids.size(), ids_shown);
    text += fmt::format("  {}{}: {}\n", fmt::join(std::span(ids).first(count), ", "),
                        count < ids.size() ? fmt::format(" and {} more", ids.size() - count) : "",
                        reason);
  }
  const std::vector<std::string_view> names = names_of(in_model_order(missing));
  if (!names.empty())
    text +=
        fmt::format("  To see them, dump in one layer of each kind: {}\n", fmt::join(names, ", "));
  return text;
}

std::string tables_text(const Report& report) {
  const bool has_weights = !report.weight_errors.empty();
  std::string text =
      fmt::format("\n{:<28}{:<13}{:>6}{:>11}{:>11}{:>7}{}\n", "tap", "verdict", "rows", "error",
                  "differing", "flips", has_weights ? "    weights" : "");
  for (const TapResult& tap : report.taps) {
    text +=
        fmt::format("{:<28}{:<13}{:>6}{:>11.1e}{:>10.2f}%{:>7}{}{}\n", tap.tap,
                    name_of(tap.verdict), tap.rows, tap.relative_error, 100 * tap.share_differing,
                    tap.flips, tap.weight_error ? fmt::format("{:>11.1e}", *tap.weight_error) : "",
                    tap.levels ? fmt::format("  across a gap: {:.2g} times its noise of {:.2g}%",
                                             tap.levels->error, 100 * tap.levels->noise)
                    : tap.across_gap ? "  across a gap"
                                     : "");
  }
  if (!report.drift.empty()) text += "\nlayer        own  inherited      total\n";
  for (const auto& [layer, own, inherited, total] : report.drift) {
    text += fmt::format("{:>5}{:>11.1e}{:>11.1e}{:>11.1e}\n", layer, own, inherited, total);
  }
  return text;
}

std::string weights_text(const Report& report) {
  std::string text = line("weights", printable(report.weights));
  if (report.weight_errors.empty() || report.taps.empty()) return text;
  const WeightError tensor =
      std::ranges::max(report.weight_errors, {}, &WeightError::relative_error);
  text += line("", fmt::format("{} tensors differ from the model's by at most {:.1e} ({})",
                               report.weight_errors.size(), tensor.relative_error, tensor.tensor));
  if (std::ranges::any_of(report.weight_errors, &WeightError::is_implausible)) {
    text += line("", "that is more than quantising explains: look at how the port loads them");
  }
  const TapResult by_weights = std::ranges::max(report.taps, {}, &TapResult::weight_error);
  if (!by_weights.weight_error) return text;
  return text +
         line("",
              fmt::format(
                  "they change a tap by at most {:.1e} ({}), where the arithmetic is off by {:.1e}",
                  *by_weights.weight_error, by_weights.tap, by_weights.relative_error));
}

std::string skipped_text(const Report& report, bool verbose) {
  const std::size_t shown =
      verbose ? report.skipped.size() : std::min(report.skipped.size(), findings_shown);
  std::string text;
  for (const SkippedTap& tap : std::span(report.skipped).first(shown)) {
    text += line(text.empty() ? "skipped" : "",
                 fmt::format("{} rows of {}, for lack of {}", tap.rows, tap.tap, tap.lacks));
  }
  if (shown == report.skipped.size()) return text;
  return text + line("", fmt::format("and {} more taps{}", report.skipped.size() - shown,
                                     report.missing_weights.empty()
                                         ? ""
                                         : "; --list-weights names every weight needed"));
}

}  // namespace

std::string terms_text(const Report& report, bool verbose) {
  std::string text;
  if (report.part) {
    text += line("shard", fmt::format("{} of 0-{}: only the merged report is the trace's verdict",
                                      report.part->shard.index, report.part->shard.count - 1));
  }
  if (report.sample) {
    text += line("sample", fmt::format("at most {} rows of each layer were judged, of {}: a fault "
                                       "in the others alone would not show",
                                       *report.sample, report.tokens));
  }
  if (!report.profile.empty() || !report.declared.empty()) text += line("profile", report.profile);
  for (const std::string& declaration : report.declared) text += line("", declaration);
  for (const std::string& freedom : report.freedoms) text += line("freedom", freedom);
  if (!report.weights.empty()) text += weights_text(report);
  return text + skipped_text(report, verbose);
}

std::string ranges_text(const Positions& positions) {
  constexpr int ranges_shown = 6;
  return as_ranges(positions, ranges_shown);
}

std::vector<std::string_view> names_of(const std::vector<Tap>& taps) {
  std::vector<std::string_view> names(taps.size());
  std::ranges::transform(taps, names.begin(), [](Tap tap) { return short_name_of(tap); });
  return names;
}

std::map<std::string, double> smallest_seen(const Report& report) {
  std::map<std::string, double> smallest;
  for (const TapResult& tap : report.taps) {
    if (!tap.levels) continue;
    for (const auto& [name, share] : tap.levels->smallest_seen) {
      smallest[name] = std::max(smallest[name], share);
    }
  }
  return smallest;
}

std::string sensitivity_text(const Report& report) {
  std::vector<std::string> parts;
  for (const auto& [name, share] : smallest_seen(report)) {
    parts.push_back(fmt::format("{} {:.3g}%", name, 100 * share));
  }
  if (parts.empty()) return "";
  return fmt::format("The smallest error that would have shown in every layer: {}.",
                     fmt::join(parts, ", "));
}

std::string measurement_text(const Measurement& measured) {
  const auto parameter = std::ranges::find(parameters(), measured.name, &Parameter::name);
  const bool is_part = parameter == parameters().end() && measured.expected == 1;
  const std::string place =
      measured.index ? fmt::format(" at position {}", *measured.index) : std::string();
  if (!is_part && (parameter == parameters().end() || parameter->kind != Parameter::Kind::factor)) {
    const std::string doubt =
        measured.uncertainty > 0 ? fmt::format(" ± {:.1g}", measured.uncertainty) : "";
    return fmt::format("the {}{} is {:.4g}{}, expected {:.4g}", measured.name, place,
                       measured.found, doubt, measured.expected);
  }
  const double leading = std::floor(std::log10(measured.uncertainty));
  const int digits = std::isfinite(leading) ? static_cast<int>(std::clamp(-leading, 2.0, 6.0)) : 2;
  const double unit = std::pow(10.0, -digits);
  const std::string factor =
      fmt::format("{:.{}f} ± {:.{}f}", std::round(measured.found / unit) * unit + 0.0, digits,
                  std::max(measured.uncertainty, unit), digits);
  const std::string name = measured.index ? fmt::format("{} {}", measured.name, *measured.index)
                                          : "the " + measured.name;
  return is_part
             ? fmt::format("{} contributes {} of what it should", name, factor)
             : fmt::format("the {}{} is {} times what it should be", measured.name, place, factor);
}

std::string finding_text(const Finding& finding) {
  std::string text = fmt::format(
      "{} at {}, {} {}{}\n", name_of(finding.verdict), finding.tap,
      finding.id.tap == Tap::summaries ? "region" : "position", finding.positions.front(),
      finding.possible.size() > 1 ? " (across a gap, so it may be wrong)" : "");
  text += line("value", finding.detail);
  text += line("from", fmt::format("{}", fmt::join(finding.replayed_from, ", ")));
  for (const std::string& note : finding.pattern) {
    text += line(&note == &finding.pattern.front() ? "pattern" : "", note);
  }
  for (const Measurement& measured : finding.measured) {
    text +=
        line(&measured == &finding.measured.front() ? "measured" : "", measurement_text(measured));
  }
  if (finding.causes.empty())
    return text + line("cause", "unknown: no catalogued fault gives these values");
  text += line("cause",
               fmt::format("{}: the port {}", causes_of(finding), finding.causes.front()->what));
  for (const Fault* fault : finding.on_top_of)
    text += line("", fmt::format("on top of {}", fault->id));
  return text + line("fix", finding.causes.front()->fix);
}

std::string result_text(const Report& report, const TapResult& tap) {
  const auto finding = std::ranges::find(report.findings, tap.id, &Finding::id);
  return finding != report.findings.end()
             ? finding_text(*finding)
             : fmt::format("{} at {}\n", name_of(tap.verdict), tap.tap);
}

std::string terminal_report(const Report& report, Verdict required, bool verbose) {
  Index flips = 0;
  for (const TapResult& tap : report.taps) flips += tap.flips;
  std::string text = fmt::format(
      "{}: {} ({} required); {} taps over {} tokens", passes(report, required) ? "PASS" : "FAIL",
      name_of(report.verdict), name_of(required), report.taps.size(), report.tokens);
  if (const std::string thin = thin_coverage_text(report);
      !thin.empty() && report.verdict <= required)
    text += "; " + thin;
  if (!report.skipped.empty()) text += fmt::format("; {} taps skipped", report.skipped.size());
  text += flips > 0 ? fmt::format("; {} close choices went the other way\n", flips) : "\n";
  text += terms_text(report, verbose);
  if (report.verdict == Verdict::conformant && required == Verdict::exact) {
    text +=
        fmt::format("The bits first differ from the reference's at {}.\n",
                    std::ranges::find(report.taps, Verdict::conformant, &TapResult::verdict)->tap);
  }
  text += findings_text(report, verbose);
  if (report.blind_spots && report.verdict <= required) {
    text += coverage_text(report, verbose);
    if (const std::string seen = sensitivity_text(report); !seen.empty()) text += seen + "\n";
  }
  return verbose ? text + tables_text(report) : text;
}

}  // namespace step5
