#include "conformance/certify/bisect/shrinker.hpp"

#include <fmt/format.h>

#include "conformance/certify/bisect/observation.hpp"
#include "conformance/certify/bisect/reductions.hpp"
#include "ref_cpu/base/folder.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5::certify {
namespace {

struct FailingSchedule {
  Job job;
  Index sequence;
  Finding finding;
  std::set<TapId> unseen;
};

class Shrinker {
 public:
  Shrinker(Driver& driver, const Model& model, const BisectOptions& options, Bisection& result)
      : driver_(driver), model_(model), options_(options), result_(result) {}

  /// Whether the last run was followed exactly, and judged in full.
  bool was_judged() const { return was_judged_; }

  std::optional<FailingSchedule> run(const std::string& what, const Job& schedule) {
    const Job job = driver_.new_job("schedule", options_.checkpoint, experts_of(model_),
                                    schedule.sequences, schedule.steps);
    options_.on_job(job.id);
    std::string& outcome =
        result_.runs.emplace_back(Bisection::Run{job.id, job.tokens(), what, "passes"}).result;
    Answer answer = driver_.run(job);
    const Model own = answer.reply.weights.empty() && !options_.weights.empty()
                          ? with_overlay(model_, options_.weights)
                          : accept_weights(driver_, answer, model_);
    std::vector<std::unique_ptr<Trace>> traces = accept_traces(driver_, answer, model_.config, job);
    was_judged_ = answer.reply.not_honoured.empty();
    if (!was_judged_)
      outcome = fmt::format("not honoured: {}", fmt::join(answer.reply.not_honoured, ", "));
    for (Index i = 0; i < std::ssize(traces) && answer.is_done(); ++i) {
      if (!traces[i]) continue;
      Observation seen{.model = own, .trace = std::move(traces[i]), .asked = job.sequences[i]};
      seen.report = check_answer(driver_, answer, own, *seen.trace, seen.asked, options_.check);
      seen.given = rows_given(*seen.trace, model_.config, seen.asked);
      seen.finding = shortfall_of(seen.report, options_.required, own, *seen.trace, seen.given);
      if (seen.finding) {
        outcome = fmt::format("{}, in sequence {}", brief_finding(*seen.finding), i);
        return FailingSchedule{job, i, *seen.finding, seen.gap_before(*seen.finding)};
      }
      if (const auto lack = indispensable_gap(*seen.trace, seen.asked, seen.report.verdict)) {
        was_judged_ = false;
        outcome = "the trace lacks " + lack->name();
      }
    }
    if (answer.is_done()) return std::nullopt;
    was_judged_ = false;
    outcome = fmt::format("{}: {}", answer.failure ? name_of(*answer.failure) : "unsupported",
                          answer.detail);
    if (answer.failure) result_.port_failure = answer;
    return std::nullopt;
  }

  /// Takes the first reduction that still fails. False if there is none, or no run is left.
  bool reduce(FailingSchedule& failing) {
    const Index per_row =
        failing.finding.id.tap == Tap::summaries ? model_.config.indexer.region : 1;
    const Index position = (failing.finding.positions.front() + 1) * per_row - 1;
    for (const auto& [what, job] : reductions_of(failing.job, failing.sequence, position)) {
      if (!tried_.insert(shape_of(job)).second) continue;
      if (result_.port_failure || std::ssize(result_.runs) >= options_.budget) return false;
      if (std::optional<FailingSchedule> smaller = run(what, job)) {
        failing = std::move(*smaller);
        return true;
      }
    }
    result_.is_shortest = true;
    return false;
  }

 private:
  static std::string shape_of(const Job& job) {
    Job bare{.kind = job.kind, .steps = job.steps};
    for (const Sequence& each : job.sequences)
      bare.sequences.push_back({.tokens = each.tokens, .prefix = each.prefix});
    return job_text(bare);
  }

  Driver& driver_;
  const Model& model_;
  const BisectOptions& options_;
  Bisection& result_;
  std::set<std::string> tried_;
  bool was_judged_ = false;
};

}  // namespace

Bisection shrink_schedule(Driver& driver, const Model& model, const Job& schedule,
                          const BisectOptions& options) {
  Bisection result{.runs_to_locate = 1};
  Shrinker shrinker(driver, model, options, result);
  std::optional<FailingSchedule> failing = shrinker.run("the whole schedule", schedule);
  while (failing && shrinker.reduce(*failing)) {
  }
  driver.dismiss();
  if (!failing) {
    if (shrinker.was_judged()) result.outcome = Bisection::Outcome::passed;
    return result;
  }
  result.finding = failing->finding;
  result.unseen = failing->unseen;
  result.outcome = result.unseen.empty() ? Bisection::Outcome::op : Bisection::Outcome::span;
  result.reproducer = driver.folder() / "reproducer";
  result.schedule = describe_schedule(failing->job);
  make_folder(result.reproducer);
  write_file(result.reproducer / "job.json", job_text(failing->job));
  write_file(result.reproducer / "finding.txt", finding_text(*result.finding));
  return result;
}

}  // namespace step5::certify
