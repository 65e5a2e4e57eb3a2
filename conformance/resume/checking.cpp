#include "conformance/resume/checking.hpp"

#include <fmt/format.h>

#include <cmath>
#include <cstdlib>

#include "conformance/diagnosis/checker.hpp"
#include "conformance/resume/terms.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5::resume {
namespace {

OrderedJson state_of(const CheckProgress& progress) {
  // A shard's report carries the trials already.
  Report report = progress.report;
  report.part = {.trials = progress.trials};
  // It has null for all of these, which the other reports tell apart.
  OrderedJson non_finite = OrderedJson::object();
  for (const TapResult& tap : report.taps) {
    if (!std::isfinite(tap.relative_error))
      non_finite[tap.tap] = std::to_string(tap.relative_error);
  }
  return {{"next", progress.next},
          {"saw_non_finite", progress.saw_non_finite},
          {"non_finite_errors", non_finite},
          {"report", OrderedJson::parse(json_report(report, Verdict::conformant))}};
}

CheckProgress check_progress_in(const JsonField& state, const std::string& origin) {
  Report report = parse_json_report(state["report"].value().dump(), origin);
  if (!report.part) state["report"].fail("a report with its trials");
  const JsonField non_finite = state["non_finite_errors"];
  for (TapResult& tap : report.taps) {
    if (!non_finite.has(tap.tap)) continue;
    tap.relative_error = std::strtod(non_finite[tap.tap].string().c_str(), nullptr);
  }
  return {.next = state["next"].integer(0, INT64_MAX),
          .report = report,
          .trials = report.part->trials,
          .saw_non_finite = state["saw_non_finite"].boolean()};
}

/// A check takes the ops before `next` as judged, so the report must reach that far.
void require_place_in(const Graph& graph, const CheckProgress& progress, const JsonField& state) {
  const Report& report = progress.report;
  NodeId reached = 0;
  for (const TapResult& tap : report.taps) {
    while (reached < graph.size() && graph[reached].id != tap.id) ++reached;
    if (reached++ == graph.size()) state["report"]["taps"].fail("the model's taps, in order");
  }
  for (const Finding& finding : report.findings) {
    if (std::ranges::count(report.taps, finding.id, &TapResult::id) > 0) continue;
    state["report"]["findings"].fail("findings at the report's taps");
  }
  // Only after a wrong tap are others left out.
  state["next"].integer(reached, report.verdict == Verdict::wrong ? graph.size() : reached);
}

Terms terms_of(const Model& model, const Trace& trace, const CheckOptions& options) {
  const Overlay* overlay = overlay_of(model);
  const Model& base = overlay != nullptr && overlay->base() != nullptr ? *overlay->base() : model;
  const Shard shard = options.shard.value_or(Shard{0, 0});
  return {
      {"model", model_term(base)},
      {small_tensors_name, small_tensors_term(base)},
      {"weights", files_term(overlay != nullptr ? overlay->path() : Path())},
      {"trace", files_term(trace.path())},
      {"profile", text_term(profile_text(options.profile))},
      {"selection", text_term(fmt::format(
                        "{}; {}/{}; {}; {}{}", fmt::join(options.layers.value_or(Positions()), ","),
                        shard.index, shard.count, options.fills_gaps, options.fail_fast,
                        options.sample ? fmt::format("; {}", *options.sample) : ""))}};
}

}  // namespace

Checking::Checking(const Path& folder, const Model& model, const Trace& trace, CheckOptions options)
    : options_(std::move(options)) {
  if (folder.empty()) return;
  folder_.emplace(folder, "check", terms_of(model, trace, options_));
  options_.on_progress = [this](const CheckProgress& progress) {
    folder_->save(state_of(progress));
  };
  if (!folder_->saved()) return;
  earlier_ = std::make_shared<CheckProgress>(check_progress_in(*folder_->saved(), folder.string()));
  require_place_in(options_.profile.graph(model, std::ssize(trace.tokens())), *earlier_,
                   *folder_->saved());
  options_.resumes = earlier_.get();
}

std::string Checking::notice() const {
  return earlier_ ? fmt::format("Resuming after {} taps.\n", earlier_->report.taps.size()) : "";
}

void Checking::remove_progress() const {
  if (folder_) folder_->remove();
}

}  // namespace step5::resume
