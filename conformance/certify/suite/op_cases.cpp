// The op vectors: a job for each op.
#include <fmt/core.h>

#include "conformance/certify/suite/examiner.hpp"
#include "conformance/vectors/vectors.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/folder.hpp"

namespace step5::certify {
namespace {

using OpStatus = vectors::Result::Status;

/// A case stands for one tap of its op. What the profile declares for another can be neither passed
/// nor failed.
bool may_be_declared(const vectors::Result& result, const Profile& profile) {
  if (result.verdict == Verdict::approximate && !declarations(profile).empty()) return true;
  return std::ranges::any_of(profile.accepted, [&](const Accepted& accepted) {
    return std::ranges::count(result.causes, accepted.fault->id) > 0;
  });
}

/// Empty if the answer is rejected.
std::vector<vectors::Result> judge_outputs(Driver& driver, const Job& job, const Profile& profile,
                                           Answer& answer) {
  try {
    std::vector<vectors::Result> results =
        vectors::Folder(job.vectors).check_with(profile, job.out);
    const auto unreadable =
        std::ranges::find(results, OpStatus::unreadable, &vectors::Result::status);
    if (unreadable != results.end()) throw InputError("{}", unreadable->detail);
    if (std::ranges::count(results, OpStatus::judged, &vectors::Result::status) > 0) return results;
    throw InputError("{}: has no output, expected ID/output.safetensors for the cases",
                     job.out.string());
  } catch (const InputError& error) {
    driver.reject(answer, Failure::garbage, error.what());
    return {};
  }
}

}  // namespace

CaseResult Examiner::run_op(const std::string& op) {
  Job job = driver_.new_job("op", op);
  job.op = op;
  job.vectors = job.folder() / "vectors";
  job.out = job.folder() / "outputs";
  vectors::write_vectors(
      {.patterns = {op}, .size = options_.real_widths ? "real" : "quick", .seed = options_.seed},
      job.vectors, {.with_expected = false});
  make_folder(job.out);

  Answer answer = ask(job);
  const auto results = answer.is_done() ? judge_outputs(driver_, job, options_.profile, answer)
                                        : std::vector<vectors::Result>();
  CaseResult result{.name = op,
                    .status = CaseResult::Status::passed,
                    .detail = fmt::format("{} cases", results.size())};
  if (!settle(result, job, answer)) return result;

  const vectors::Result* worst = nullptr;
  for (const vectors::Result& each : results) {
    const bool is_missing = each.status == OpStatus::missing;
    if (is_missing ||
        (!each.passes(options_.required) && may_be_declared(each, options_.profile))) {
      result.status = CaseResult::Status::incomplete;
      result.detail = is_missing ? each.id + " has no output"
                                 : each.id + " is off, perhaps as the profile declares";
    } else if (worst == nullptr || each.verdict > worst->verdict) {
      worst = &each;
      result.verdict = each.verdict;
    }
  }
  if (worst != nullptr && !worst->passes(options_.required)) {
    fail(result, job, answer);
    result.evidence = worst->text() + "\n";
    result.detail = fmt::format("{} in {}{}", name_of(worst->verdict), worst->id,
                                worst->causes.empty() ? "" : ": " + worst->causes.front());
  }
  return result;
}

}  // namespace step5::certify
