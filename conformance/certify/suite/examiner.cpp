// What all kinds of case share, and the text suites.
#include "conformance/certify/suite/examiner.hpp"

#include "ref_cpu/base/error.hpp"

namespace step5::certify {
namespace {

constexpr Index text_failures_shown = 10;
constexpr std::size_t most_warnings = 20;

/// Without the expected answers, which a port could hand back by mistake.
std::string questions_of(text::Suite suite, const std::vector<text::JsonLine>& cases) {
  std::string lines;
  for (const text::JsonLine& line : cases) {
    text::Value question = text::Value::object();
    for (const char* key :
         {"id", "text", "messages", "tools", "kwargs", "output", "deltas", "width", "height"}) {
      if (const text::Value* value = line.value.find(key)) question.add(key, *value);
    }
    if (suite == text::Suite::detokenize) question.add("ids", line.field()["ids"].value());
    lines += to_json(question) + "\n";
  }
  return lines;
}

std::string evidence_of(const text::Judgement& judgement) {
  std::string evidence = judgement.summary() + "\n";
  if (!judgement.cause.empty()) {
    evidence += fmt::format("  cause    {}: {}\n", judgement.cause, judgement.explanation);
  }
  Index shown = 0;
  for (const auto& [name, status, detail] : judgement.cases) {
    if (status != text::CaseResult::Status::failed || ++shown > text_failures_shown) continue;
    evidence += fmt::format("  {}: {}\n", name, detail);
  }
  return evidence;
}

}  // namespace

Examiner::Examiner(Driver& driver, const CertifyOptions& options)
    : driver_(driver), options_(options), checkpoints_(options.checkpoints, options.seed) {
  check_.fail_fast = true;
  check_.profile = options.profile;
  check_.trusts_weights = options.trusts_weights;
  for (const Fault& fault : catalogue()) {
    not_ruled_out_.emplace(fault.id, "no case that could show it has passed");
  }
}

Answer Examiner::ask(const Job& job) {
  options_.on_job(job.id);
  passed_jobs_.insert(job.folder());
  Answer answer = driver_.run(job);
  has_heard_port_ |= !answer.failure;
  return answer;
}

void Examiner::fail(CaseResult& result, const Job& job, const Answer& answer) {
  result.status = CaseResult::Status::failed;
  result.log = answer.log.lexically_relative(driver_.folder());
  result.log_tail = answer.log_tail;
  result.job = job.folder().lexically_relative(driver_.folder());
  passed_jobs_.erase(job.folder());
}

bool Examiner::settle(CaseResult& result, const Job& job, const Answer& answer) {
  result.port_seconds += answer.seconds;
  if (result.log.empty()) result.log = answer.log.lexically_relative(driver_.folder());
  if (answer.is_done()) return true;
  result.status = CaseResult::Status::unsupported;
  result.failure = answer.failure;
  result.detail = answer.detail;
  if (answer.failure) fail(result, job, answer);
  return false;
}

CaseResult Examiner::run_text(text::Suite suite) {
  const std::string name(name_of(suite));
  Job job = driver_.new_job(name, name);
  job.cases = job.folder() / "cases.jsonl";
  job.out = job.folder() / "answers.jsonl";
  const text::TokenizerFile tokenizer = options_.tokenizer.empty()
                                            ? text::synthetic_tokenizer()
                                            : text::open_tokenizer(options_.tokenizer);
  if (needs_tokenizer(suite)) {
    job.tokenizer = job.folder() / text::tokenizer_file_name;
    write_file(job.tokenizer, tokenizer.json);
  }
  const auto cases = text::read_json_lines(text::bundled_cases(suite, tokenizer), "the suite");
  write_file(job.cases, questions_of(suite, cases));

  Answer answer = ask(job);
  text::Judgement judgement;
  try {
    if (answer.is_done()) {
      const MappedFile file(job.out);
      const std::string_view lines(reinterpret_cast<const char*>(file.bytes().data()),
                                   file.bytes().size());
      judgement = text::judge(suite, cases, text::read_json_lines(lines, job.out), &tokenizer);
    }
  } catch (const InputError& error) {
    driver_.reject(answer, Failure::garbage, error.what());
  }

  CaseResult result{.name = name, .status = CaseResult::Status::passed};
  if (!settle(result, job, answer)) return result;
  result.verdict = judgement.passed() ? Verdict::exact : Verdict::wrong;
  result.detail = judgement.summary() + (judgement.cause.empty() ? "" : "; " + judgement.cause);
  if (!judgement.passed()) {
    fail(result, job, answer);
    result.evidence = evidence_of(judgement);
  }
  return result;
}

void Examiner::finish(Certificate& certificate) {
  driver_.dismiss();
  endpoint_.reset();
  certificate.port_versions = driver_.versions();
  certificate.fixtures = checkpoints_.records();
  for (const auto& [fixture, weights] : own_weights_) certificate.own_weights.push_back(weights);
  certificate.not_ruled_out = not_ruled_out_;
  for (const AreaResult& area : certificate.areas) {
    for (const CaseResult& result : area.cases) {
      if (!result.first) continue;
      for (const Fault* cause : result.first->causes) {
        certificate.not_ruled_out[std::string(cause->id)] = "it explains a failure";
      }
    }
  }
  certificate.warnings = driver_.warnings();
  std::copy_n(warnings_.begin(), std::min(warnings_.size(), most_warnings),
              std::back_inserter(certificate.warnings));
  // Not sooner, since a later reply may name the weights in an earlier job's folder.
  std::error_code ignored;
  for (const Path& folder : passed_jobs_) std::filesystem::remove_all(folder, ignored);
}

}  // namespace step5::certify
