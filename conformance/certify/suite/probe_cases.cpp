// The cases that ask a server for log-probabilities, and judge them as a trace of logits.
#include <fmt/core.h>

#include "conformance/certify/suite/examiner.hpp"

namespace step5::certify {
namespace {

struct Logits {
  std::vector<Token> tokens;
  std::map<Index, std::vector<float>> rows;  // log-probabilities, by position
};

struct Turn {
  std::size_t sequence;
  Index row;
};

std::vector<Turn> turns_of(const ProbeCase& plan) {
  std::vector<Turn> turns;
  std::size_t rounds = 0;
  for (const Prompts& prompts : plan.sequences) rounds = std::max(rounds, prompts.rows.size());
  for (std::size_t round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < plan.sequences.size(); ++i) {
      if (round < plan.sequences[i].rows.size())
        turns.push_back({i, plan.sequences[i].rows[round]});
    }
  }
  return turns;
}

/// Returns how many of the tokens were of use: those up to the first whose id is not given.
Index add_completion(Logits& logits, Index row, const Completion& completion, Index asked) {
  const Index given = std::min(asked, std::ssize(completion));
  for (Index i = 0;; ++i) {
    logits.rows[row + i] = completion[i].log_probabilities;
    if (i + 1 == given || !completion[i].chosen) return i + 1;
    logits.tokens.push_back(*completion[i].chosen);
  }
}

/// A probe's first logit is zero, so a difference from it is the logit itself.
void write_logits(const Logits& logits, Index vocabulary, const Path& path) {
  const Index rows = std::ssize(logits.rows);
  SafetensorsWriter file(path, {{"tokens", DType::i32, {std::ssize(logits.tokens)}},
                                {"logits", DType::bf16, {rows, vocabulary}},
                                {"logits.positions", DType::i64, {rows}}});
  file.append("tokens", std::as_bytes(std::span(logits.tokens)));
  for (auto [position, values] : logits.rows) {
    const float zero = values.front();
    for (float& value : values) value -= zero;
    file.append("logits", make_matrix(DType::bf16, values, vocabulary).bytes());
    file.append("logits.positions", std::as_bytes(std::span(&position, 1)));
  }
  file.commit();
}

}  // namespace

CaseResult Examiner::run_probe(const Area& area, const ProbeCase& plan) {
  const Checkpoint& probe = checkpoints_.probe(plan.part, options_.real_widths);
  const Config& config = probe.model.config;
  const Job job = driver_.new_job("probe", fmt::format("{}-{}", area.name, plan.name));
  options_.on_job(job.id);
  passed_jobs_.insert(job.folder());

  const std::vector<Turn> turns = turns_of(plan);
  const Index asked = std::max<Index>(plan.decoded, 1);
  std::vector<CompletionRequest> requests;
  for (const auto [sequence, row] : turns) {
    const std::vector<Token>& tokens = plan.sequences[sequence].tokens;
    requests.push_back({{tokens.begin(), tokens.begin() + row + 1}, asked});
  }
  if (endpoint_ && endpoint_->model() != probe.folder) endpoint_.reset();
  if (!endpoint_) endpoint_ = std::make_unique<Endpoint>(driver_, probe.folder, config.vocabulary);
  auto [answer, completions] =
      endpoint_->complete(requests, plan.at_once, driver_.folder() / "logs" / (job.id + ".log"));
  // A server may refuse a length, or to generate. It may not refuse the rest.
  if (answer.is_unsupported() && area.tier == Tier::brief && plan.decoded == 0)
    answer.failure = Failure::failed;
  if (answer.failure) endpoint_.reset();
  has_heard_port_ |= !answer.failure;

  CaseResult result{
      .name = plan.name, .status = CaseResult::Status::passed, .fixture = probe.record.name};
  if (!settle(result, job, answer)) return result;
  std::vector<Logits> sequences;
  for (const Prompts& prompts : plan.sequences) sequences.push_back({prompts.tokens});
  Index rows = 0;
  for (std::size_t i = 0; i < turns.size(); ++i)
    rows += add_completion(sequences[turns[i].sequence], turns[i].row, completions[i], asked);

  CheckOptions settings = check_;
  settings.profile.logits = 0;  // a probe's tokenizer has every id
  settings.coverage = plan.sequences.size() == 1;
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    const Path path = job.folder() / fmt::format("trace-{}.safetensors", i);
    write_logits(sequences[i], config.vocabulary, path);
    if (!weigh(result, check(probe.model, Trace(path, config), settings), job, answer))
      return result;
  }
  result.detail = fmt::format("{} rows of logits", rows);
  if (rows < asked * std::ssize(turns)) {
    result.status = CaseResult::Status::unsupported;
    result.detail = fmt::format("the server gave {} of {} tokens with their ids", rows,
                                asked * std::ssize(turns));
  }
  return result;
}

}  // namespace step5::certify
