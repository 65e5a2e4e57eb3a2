#include <fmt/format.h>

#include "conformance/certify/bisect/bisect.hpp"
#include "conformance/report/markup.hpp"
#include "ref_cpu/base/json.hpp"

namespace step5::certify {
namespace {

constexpr int bisection_version = 1;
constexpr std::size_t unseen_listed = 8;

std::string runs_text(const std::vector<Bisection::Run>& runs) {
  std::size_t width = 0;
  for (const Bisection::Run& run : runs) width = std::max(width, run.asked.size());
  std::string text;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    text += fmt::format("run {:<2}{:>6} {:<8}{:<{}}  {}\n", i + 1, runs[i].tokens,
                        runs[i].tokens == 1 ? "token" : "tokens", runs[i].asked, width,
                        one_line(runs[i].result));
  }
  return text;
}

/// In the patterns that `record --taps` takes.
std::string next_text(const Sequence& next) {
  std::vector<std::string> patterns{"layers.*.out"};
  for (const TapId id : next.taps) {
    const std::string name = id.name();
    if (id.tap == Tap::attn_norm) patterns.push_back(name.substr(0, name.rfind('.')) + ".*");
    if (id.mtp() ? is_layer_output(id.tap) : stage_of(id.tap) != Stage::layers)
      patterns.push_back(name);
  }
  std::string text = fmt::format("\nDump next: {}\n", fmt::join(patterns, ","));
  if (next.last_layer) text += fmt::format("The run may stop after layer {}.\n", *next.last_layer);
  return text;
}

std::string bypass_text(const Bisection::Bypass& bypass) {
  std::string text = fmt::format(
      "\nFiner taps change the layer outputs: they bypass a fused kernel between {} and {}.\n",
      fmt::join(bypass.from, ", "), bypass.to);
  if (bypass.by.empty()) return text;
  return text +
         fmt::format("  It is bypassed by tapping {}.\n", fmt::join(tap_names(bypass.by), " or "));
}

std::string verdict_line(const Bisection& result) {
  const std::string runs = result.runs.empty() ? ""
                                               : fmt::format(" in {} run{}", result.runs_to_locate,
                                                             result.runs_to_locate == 1 ? "" : "s");
  const std::vector<std::string> unseen = tap_names(result.unseen);
  switch (result.outcome) {
    case Bisection::Outcome::op:
      return fmt::format("FAIL: found at {}{}", result.finding->tap, runs);
    case Bisection::Outcome::span:
      return fmt::format("FAIL: narrowed{} to a span that ends at {}; not seen inside it: {}", runs,
                         result.finding->tap,
                         unseen.size() > unseen_listed
                             ? fmt::format("{} taps from {} on", unseen.size(), unseen.front())
                             : fmt::format("{}", fmt::join(unseen, ", ")));
    case Bisection::Outcome::passed:
      return fmt::format(
          "PASS: nothing found{}; seen op by op: {}", runs,
          result.tapped_layers.empty() ? "no layer" : "layer " + ranges_text(result.tapped_layers));
    default:
      return result.next ? "UNDECIDED: more taps are needed"
                         : "FAIL: the port gave too little to judge";
  }
}

OrderedJson first_json(const Finding& finding) {
  const Report report{.model_layers = INT64_MAX, .verdict = finding.verdict, .findings = {finding}};
  OrderedJson json = OrderedJson::parse(json_report(report, Verdict::exact))["first"];
  if (finding.id.tap == Tap::final_norm || finding.id.tap == Tap::logits) json["layer"] = nullptr;
  return json;
}

}  // namespace

std::string_view name_of(Bisection::Outcome outcome) {
  constexpr std::array<std::string_view, 4> names{"passed", "op", "span", "undecided"};
  return names.at(static_cast<int>(outcome));
}

std::string bisection_text(const Bisection& result) {
  std::string text = runs_text(result.runs);
  if (result.finding) text += "\n" + finding_text(*result.finding);
  if (!result.tokens.empty()) {
    text += fmt::format(
        "  prompt   cut to {}, with {} prefilled; {}\n", result.tokens.size(), result.prefill,
        result.is_shortest ? "one token fewer does not fail" : "fewer tokens may fail too");
    text += fmt::format("  again    {}\n", one_line(shell_text(result.recheck)));
  }
  if (!result.schedule.empty()) {
    text += fmt::format("  schedule cut to {}; {}\n  job      {}\n", result.schedule,
                        result.is_shortest ? "nothing simpler fails" : "less may fail too",
                        one_line((result.reproducer / "job.json").string()));
  }
  if (result.bypass) text += bypass_text(*result.bypass);
  if (const std::optional<Answer>& answer = result.port_failure) {
    text += fmt::format("\n{}: {}\n{}  log      {}\n", name_of(*answer->failure),
                        one_line(answer->detail), plain_lines(answer->log_tail, "  | "),
                        one_line(answer->log.string()));
  }
  if (!result.notes.empty()) text += "\n";
  for (const std::string& note : result.notes) text += one_line(note) + "\n";
  if (result.next) text += next_text(*result.next);
  text += "\n" + verdict_line(result) + "\n";
  return text.substr(text.find_first_not_of('\n'));
}

std::string bisection_json(const Bisection& result) {
  OrderedJson json{{"format", "step5-bisect"},
                   {"version", bisection_version},
                   {"outcome", name_of(result.outcome)},
                   {"first", result.finding ? first_json(*result.finding) : nullptr},
                   {"unseen", tap_names(result.unseen)},
                   {"bypassed", nullptr},
                   {"prompt", nullptr},
                   {"schedule", nullptr},
                   {"reproducer", nullptr},
                   {"next", nullptr},
                   {"port_failure", nullptr},
                   {"tapped_layers", result.tapped_layers},
                   {"runs_to_locate", result.runs_to_locate},
                   {"runs", OrderedJson::array()},
                   {"notes", result.notes}};
  if (const auto& bypass = result.bypass) {
    json["bypassed"] = {{"from", bypass->from}, {"to", bypass->to}, {"by", tap_names(bypass->by)}};
  }
  if (!result.tokens.empty()) {
    json["prompt"] = {
        {"tokens", result.tokens}, {"prefill", result.prefill}, {"shortest", result.is_shortest}};
    json["reproducer"] = {{"folder", result.reproducer}, {"command", result.recheck}};
  }
  if (!result.schedule.empty()) {
    json["schedule"] = {{"summary", result.schedule},
                        {"job", result.reproducer / "job.json"},
                        {"smallest", result.is_shortest}};
  }
  if (const auto& next = result.next) {
    json["next"] = {{"taps", tap_names(next->taps)},
                    {"last_layer", next->last_layer ? OrderedJson(*next->last_layer) : nullptr}};
  }
  if (const auto& answer = result.port_failure) {
    json["port_failure"] = {{"failure", name_of(*answer->failure)},
                            {"detail", answer->detail},
                            {"log", answer->log},
                            {"log_tail", answer->log_tail}};
  }
  for (const auto& [job, tokens, asked, outcome] : result.runs) {
    json["runs"].push_back(
        {{"job", job}, {"tokens", tokens}, {"asked", asked}, {"result", outcome}});
  }
  return to_text(json);
}

}  // namespace step5::certify
