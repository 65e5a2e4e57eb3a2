#include "conformance/certify/bisect/prober.hpp"

#include <fmt/core.h>

#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5::certify {
namespace {

constexpr Index longest_unsampled = 512;

}  // namespace

Index Prober::runs_left() const {
  return result_.port_failure ? 0 : options_.budget - std::ssize(result_.runs);
}

void Prober::choose_rows(Sequence& sequence) const {
  sequence.rows.reset();
  sequence.whole.clear();
  if (sequence.length() > longest_unsampled) sample_rows(sequence, model_.config, rows_);
}

Index Prober::rows_for(Sequence sequence) const {
  choose_rows(sequence);
  return sequence.rows ? std::ssize(*sequence.rows) : sequence.length();
}

std::optional<Observation> Prober::observe(std::string_view purpose, std::string asked,
                                           Sequence sequence,
                                           const std::optional<Positions>& layers) {
  if (runs_left() == 0) return std::nullopt;
  choose_rows(sequence);
  const Job job = driver_.new_job(purpose, options_.checkpoint, experts_of(model_), {sequence});
  options_.on_job(job.id);
  result_.runs.push_back({job.id, sequence.length(), std::move(asked)});

  Answer answer = driver_.run(job);
  Observation seen{
      .model = accept_weights(driver_, answer, model_),
      .asked = job.sequences.front(),
      .weights = answer.reply.weights.empty() ? options_.weights : answer.reply.weights};
  if (answer.reply.weights.empty() && !seen.weights.empty())
    seen.model = with_overlay(model_, seen.weights);
  if (answer.is_done()) seen.trace = accept_trace(driver_, answer, model_.config, seen.asked);
  if (answer.is_done()) {
    CheckOptions settings = options_.check;
    settings.layers = layers;
    settings.trusts_weights = true;  // finer taps say nothing more of them
    seen.report = check_answer(driver_, answer, seen.model, *seen.trace, seen.asked, settings);
  }
  was_refused_ = answer.is_unsupported();
  if (!answer.is_done()) {
    remark(fmt::format("{}: {}", answer.failure ? name_of(*answer.failure) : "unsupported",
                       answer.detail));
    if (answer.failure) result_.port_failure = answer;
    return std::nullopt;
  }

  seen.given = rows_given(*seen.trace, model_.config, seen.asked);
  seen.finding = shortfall_of(seen.report, options_.required, seen.model, *seen.trace, seen.given);
  remark(seen.finding               ? brief_finding(*seen.finding)
         : seen.report.taps.empty() ? "not judged"
                                    : std::string(name_of(seen.report.verdict)));
  return seen;
}

}  // namespace step5::certify
