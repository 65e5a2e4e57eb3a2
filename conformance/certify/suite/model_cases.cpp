// The cases that run the model.
#include <fmt/format.h>

#include "conformance/certify/protocol/schedule.hpp"
#include "conformance/certify/protocol/wanted.hpp"
#include "conformance/certify/suite/examiner.hpp"
#include "fixtures/harsh.hpp"
#include "ref_cpu/checkpoint/parts.hpp"

namespace step5::certify {
namespace {

/// Of longer sequences only a sample of rows is judged.
constexpr Index most_whole_rows = 128;

Model part_of(const Model& model, ModelCase::Part part) {
  using enum ModelCase::Part;
  const TowerConfig& tower = model.config.parts.tower;
  if (part == overview || part == crop)
    return tower_of(model, tower.patch * (part == crop ? tower.crop_grid : tower.overview_grid));
  return part == stages ? with_stages(model) : model;
}

Sequence tile_sequence(const Config& config, Seed seed) {
  const std::vector<TapId> taps = taps_of(config);
  return {.tokens = patch_numbers(config),
          .taps = {taps.begin(), taps.end()},
          .image = random_tile(seed, config.grid * config.parts.tower.patch)};
}

/// Two runs of placeholders, as of a crop and an overview, with other tokens around them.
void add_image_rows(Sequence& sequence, const Config& config, Seed seed) {
  const Index eighth = sequence.length() / 8;
  std::fill_n(&sequence.tokens[eighth], eighth, config.parts.image_token);
  std::fill_n(&sequence.tokens[3 * eighth], 2 * eighth, config.parts.image_token);
  sequence.image = random_image_rows(seed + Seed(sequence.length()), config, sequence.tokens);
}

/// Each has its own tokens, so that a cache left over from another job or request shows.
std::vector<Sequence> sequences_for(const ModelCase& plan, const Config& config, Seed seed) {
  if (plan.is_tile()) return {tile_sequence(config, seed)};
  std::vector<Sequence> sequences;
  for (const auto& [length, decoded, prefix] : plan.lengths) {
    const Seed own = plan.steps.empty() ? 0 : Seed(sequences.size() + 1) << 56;
    Sequence sequence{.tokens = random_tokens(config, seed + own + (Seed(length) << 32), length),
                      .prefill = length - decoded,
                      .last_layer = plan.last_layer,
                      .prefix = prefix};
    if (plan.part == ModelCase::Part::image_rows) add_image_rows(sequence, config, seed);
    if (is_harsh(plan.fixture)) sequence.tokens.front() = harsh_first_token;
    if (prefix)
      std::copy_n(sequences[prefix->of].tokens.begin(), prefix->tokens, sequence.tokens.begin());
    for (const TapId id : taps_of(config)) {
      if (is_in_indexer(id.tap) && !plan.taps_indexer) continue;
      if (id.layer <= plan.last_layer.value_or(id.layer)) sequence.taps.insert(id);
    }
    sequences.push_back(sequence);
  }
  if (!plan.steps.empty()) set_prefills(sequences, plan.steps);
  for (Index i = 0; i < std::ssize(sequences); ++i) {
    if (sequences[i].length() <= most_whole_rows) continue;
    Positions edges;
    for (const Index start : feed_starts(sequences, plan.steps, i))
      edges = united(edges, {start - 1, start, start + 1});
    sample_rows(sequences[i], config, edges);
  }
  return sequences;
}

std::vector<Step> with_drafts_drawn(std::vector<Step> steps, const Config& config, Seed seed) {
  for (Step& step : steps) {
    for (Feed& feed : step)
      feed.rejected = random_tokens(config, ++seed, std::ssize(feed.rejected));
  }
  return steps;
}

std::string brief_failure(const Report& report) {
  if (report.first() != nullptr) return brief_finding(*report.first());
  const auto inexact = std::ranges::find(report.taps, report.verdict, &TapResult::verdict);
  return fmt::format("{}, from {}", name_of(report.verdict), inexact->tap);
}

}  // namespace

Examiner::Attempt Examiner::attempt(const std::string& name, const Checkpoint& checkpoint,
                                    std::vector<Sequence> sequences, std::vector<Step> steps) {
  Attempt attempt{driver_.new_job(name, checkpoint.folder, checkpoint.record.experts,
                                  std::move(sequences), std::move(steps))};
  attempt.answer = ask(attempt.job);
  const Model model = check_.profile.cut(checkpoint.model);
  attempt.config = std::make_unique<Config>(model.config);
  attempt.traces = accept_traces(driver_, attempt.answer, *attempt.config, attempt.job);
  for (const Sequence& sequence : attempt.job.sequences) spent_traces_.push_back(sequence.out);
  for (const std::unique_ptr<Trace>& trace : attempt.traces) {
    if (trace) spent_traces_.push_back(trace->path());
  }
  attempt.model = accept_weights(driver_, attempt.answer, model);
  const Path& weights = attempt.answer.reply.weights;
  if (attempt.answer.is_done() && !weights.empty() &&
      !own_weights_.contains(checkpoint.record.name)) {
    own_weights_[checkpoint.record.name].files = {checkpoint.record.name, checkpoint.record.experts,
                                                  file_hashes(weights)};
  }
  return attempt;
}

void Examiner::add_coverage(const Report& report) {
  if (!report.blind_spots) return;
  for (const Fault* fault : report.applicable) {
    const auto spot = std::ranges::find(*report.blind_spots, fault, &BlindSpot::fault);
    const bool is_ruled_out = spot == report.blind_spots->end();
    // Equal bits hide nothing, and a fault that changes nothing in a case is no fault there.
    if (is_ruled_out || report.verdict == Verdict::exact) shown_in_area_.insert(fault);
    if (!is_ruled_out && !spot->is_idle) hidden_in_area_.push_back(*spot);

    const auto open = not_ruled_out_.find(std::string(fault->id));
    if (open == not_ruled_out_.end()) continue;
    if (is_ruled_out) {
      not_ruled_out_.erase(open);
    } else {
      open->second = spot->reason;
    }
  }
}

void Examiner::require_coverage(AreaResult& result) {
  std::set<std::string_view> hidden;
  std::set<Tap> taps;
  for (const BlindSpot& spot : std::exchange(hidden_in_area_, {})) {
    if (shown_in_area_.contains(spot.fault) || !must_rule_out(*result.area, *spot.fault)) continue;
    hidden.insert(spot.fault->id);
    taps.insert(spot.add.begin(), spot.add.end());
  }
  shown_in_area_.clear();
  if (hidden.empty() || result.status() != AreaResult::Status::certified) return;
  for (CaseResult& each : result.cases) {
    each.status = CaseResult::Status::incomplete;
    each.detail = fmt::format("the traces could not have shown {}", fmt::join(hidden, ", "));
    if (!taps.empty())
      each.detail += fmt::format("; add {}", fmt::join(names_of(in_model_order(taps)), ", "));
  }
}

void Examiner::add_remarks(const Report& report, const std::string& fixture) {
  const std::string origin = report.trace + ": ";  // without it, each job's warnings are the same
  for (const std::string& freedom : report.freedoms)
    warnings_.insert("conformant either way: " + freedom);
  for (const std::string& warning : report.warnings) {
    warnings_.insert(warning.starts_with(origin) ? warning.substr(origin.size()) : warning);
  }
  for (const WeightError& error : report.weight_errors) {
    WeightError& furthest = own_weights_.at(fixture).furthest;
    if (error.relative_error > furthest.relative_error) furthest = error;
    if (!error.is_implausible) continue;
    warnings_.insert(fmt::format(
        "the port's {} is further from the fixture's than quantising explains", error.tensor));
  }
}

bool Examiner::weigh(CaseResult& result, const Report& report, const Job& job,
                     const Answer& answer) {
  result.verdict = std::max(result.verdict.value_or(Verdict::exact), report.verdict);
  add_remarks(report, result.fixture);
  if (report.verdict <= options_.required) {
    add_coverage(report);
    return true;
  }
  fail(result, job, answer);
  result.detail = brief_failure(report);
  if (report.first() != nullptr) {
    result.first = *report.first();
    result.evidence = finding_text(*result.first);
  }
  write_file(job.folder() / "check.json", json_report(report, options_.required));
  write_file(job.folder() / "check.html", html_report(report, options_.required));
  return false;
}

void Examiner::judge(CaseResult& result, Attempt& attempt) {
  result.status = CaseResult::Status::passed;
  Index taps = 0;
  Index wanted = 0;
  for (std::size_t i = 0; i < attempt.traces.size(); ++i) {
    if (!attempt.traces[i]) continue;
    const Sequence& sequence = attempt.job.sequences[i];
    const Trace& trace = *attempt.traces[i];
    const Report report =
        check_answer(driver_, attempt.answer, *attempt.model, trace, sequence, check_);
    if (attempt.answer.failure) {
      settle(result, attempt.job, attempt.answer);
      return;
    }
    taps += std::ssize(report.taps);
    wanted += std::ssize(sequence.taps);
    for (const TapId id : sequence.taps) {
      const bool has_rows = row_count(*attempt.config, id, sequence.length()) > 0;
      if (trace.find(id) == nullptr && has_rows) result.missing_taps.insert(id.tap);
    }
    if (!weigh(result, report, attempt.job, attempt.answer)) {
      if (attempt.traces.size() > 1) result.detail += fmt::format(", in sequence {}", i);
      return;
    }
    if (const std::optional<TapId> gap = indispensable_gap(trace, sequence, report.verdict)) {
      result.status = CaseResult::Status::incomplete;
      result.detail = "the trace lacks " + gap->name();
    }
  }
  if (const std::vector<std::string>& left = attempt.answer.reply.not_honoured; !left.empty()) {
    result.status = CaseResult::Status::incomplete;
    result.detail = text::abridge(fmt::format("not honoured: {}", fmt::join(left, ", ")), 200);
  } else if (result.status == CaseResult::Status::passed) {
    result.detail = fmt::format("{} of {} taps", taps, wanted);
  }
}

// A correct port may take other kernels for a twin, so other bits are no failure: replay has judged
// the run already. The twins say whether the bits are the same, or whose fault a failure is.
void Examiner::compare_with_twins(CaseResult& result, const Attempt& main,
                                  const Checkpoint& checkpoint, ModelCase::Twin twin) {
  const bool is_prefilled = twin == ModelCase::Twin::prefilled;
  const std::string_view others = is_prefilled ? "prefill" : "single requests";
  const bool has_failed = result.status == CaseResult::Status::failed;
  std::optional<TapId> change;
  for (std::size_t i = 0; i < main.traces.size(); ++i) {
    Sequence sequence = main.job.sequences[i];
    if (is_prefilled || !main.job.steps.empty()) sequence.prefill = sequence.length();
    sequence.prefix.reset();
    Attempt other =
        attempt(result.name + (is_prefilled ? "-prefilled" : "-single"), checkpoint, {sequence});
    if (has_failed) {
      if (!other.answer.is_done()) return;
      const Report report =
          check_answer(driver_, other.answer, *other.model, *other.traces[0], sequence, check_);
      if (other.answer.failure || report.verdict > options_.required) return;
    } else if (!settle(result, other.job, other.answer)) {
      return;
    } else if (!change) {
      change = first_change(*main.traces[i], *other.traces[0], results_among(sequence.taps));
    }
  }
  result.detail += has_failed ? fmt::format("; the same tokens pass as {}", others)
                   : change   ? fmt::format("; other bits than {} from {}", others, change->name())
                              : fmt::format("; the same bits as {}", others);
}

void Examiner::compare_with_repeats(CaseResult& result, const Attempt& main,
                                    const Checkpoint& checkpoint) {
  const Sequence& sequence = main.job.sequences[0];
  Sequence between = sequence;
  std::ranges::reverse(between.tokens);
  const Attempt other = attempt(result.name + "-between", checkpoint, {between});
  if (!settle(result, other.job, other.answer)) return;

  const bool stays = other.answer.reply.more;
  for (int round = 0; round < (stays ? 2 : 1); ++round) {
    const bool is_new_process = !stays || round == 1;
    if (is_new_process) driver_.dismiss();
    const Attempt again = attempt(result.name + "-again", checkpoint, {sequence});
    if (!settle(result, again.job, again.answer)) return;
    const std::optional<TapId> change =
        first_change(*main.traces[0], *again.traces[0], results_among(sequence.taps));
    if (!change) continue;
    passed_jobs_.erase(main.job.folder());
    fail(result, again.job, again.answer);
    result.verdict.reset();
    result.detail = fmt::format("{} has other bits {}", change->name(),
                                is_new_process ? "in a new process" : "after another request");
    return;
  }
  result.detail += "; the same bits each time";
}

CaseResult Examiner::run_model(const Area& area, const ModelCase& plan,
                               const std::string& experts) {
  Checkpoint checkpoint = checkpoints_.get(plan.fixture, experts);
  checkpoint.model = part_of(checkpoint.model, plan.part);
  const Config& config = checkpoint.model.config;
  const std::vector<Sequence> sequences = sequences_for(plan, config, options_.seed);
  check_.coverage = area.kind == Area::Kind::serving
                        ? plan.experts == "nvfp4"
                        : plan.taps_indexer || area.kind == Area::Kind::format ||
                              (area.kind == Area::Kind::part && area.name != "images") ||
                              (area.name == "boundaries" && plan.lengths[0].tokens > config.window);

  CaseResult result{.name = plan.name(), .fixture = checkpoint.record.name};
  const std::string name = fmt::format("{}-{}", area.name, result.name);
  Attempt main =
      attempt(name, checkpoint, sequences, with_drafts_drawn(plan.steps, config, options_.seed));
  // These are about the weights and the length, so a port without schedules can be asked for them.
  if (main.answer.is_unsupported() && (area.name == "harsh" || area.is_on_request()) &&
      options_.areas.contains(std::string(area.name)))
    main = attempt(name, checkpoint, sequences);
  if (settle(result, main.job, main.answer)) {
    judge(result, main);
    if (plan.twin == ModelCase::Twin::repeats) {
      if (result.status == CaseResult::Status::passed)
        compare_with_repeats(result, main, checkpoint);
    } else if (plan.twin != ModelCase::Twin::none && !result.failure) {
      compare_with_twins(result, main, checkpoint, plan.twin);
    } else if (!main.job.steps.empty() && result.first && !result.failure) {
      compare_with_twins(result, main, checkpoint, ModelCase::Twin::singles);
    }
  }

  std::error_code ignored;
  for (const Path& trace : std::exchange(spent_traces_, {})) {
    if (passed_jobs_.contains(trace.parent_path())) std::filesystem::remove_all(trace, ignored);
  }
  return result;
}

}  // namespace step5::certify
