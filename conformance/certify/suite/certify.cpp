// Decides which cases are run, and with which format of experts.
#include "conformance/certify/suite/certify.hpp"

#include <fmt/chrono.h>

#include "conformance/certify/suite/examiner.hpp"
#include "conformance/vectors/vectors.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5::certify {
namespace {

/// One for each format, since a port may crash on those that it does not know.
constexpr Index most_failures_unheard = 3;

/// Why the options leave the area out; empty if they do not.
std::string reason_to_leave_out(const Area& area, const CertifyOptions& options) {
  const std::string name(area.name);
  if (options.skipped.contains(name)) return "left out by --skip";
  if (options.areas.contains(name)) return "";
  if (options.tier) return area.tier > *options.tier ? "above --tier" : "";
  return options.areas.empty() ? "" : "not among --areas";
}

class Session {
 public:
  Session(Driver& driver, const CertifyOptions& options, Certificate& certificate)
      : driver_(driver), options_(options), certificate_(certificate), examiner_(driver, options) {}

  void run() {
    for (const Area& area : areas(options_.subject)) {
      if (area.is_on_request() && !options_.areas.contains(std::string(area.name))) continue;
      obstacle_ = obstacle_to(area);
      AreaResult result{&area};
      if (area.kind == Area::Kind::text) {
        add(result, std::string(area.name),
            [&] { return examiner_.run_text(text::suite_named(area.name)); });
      }
      if (area.kind == Area::Kind::ops) {
        for (const std::string& op : vectors::op_names())
          add(result, op, [&] { return examiner_.run_op(op); });
      }
      for (const ModelCase& plan : cases_of(area, options_.real_widths)) add_model(result, plan);
      for (const ProbeCase& plan : probe_cases(area, options_.real_widths, options_.seed)) {
        add(result, plan.name, [&] { return examiner_.run_probe(area, plan); });
        if (plan.decoded > 0) excuse_refusal(result);
      }
      if (result.cases.empty()) {
        result.cases.push_back({.name = std::string(area.name),
                                .detail = result.left_out.empty() ? "needs --widths narrow"
                                                                  : result.left_out[0].detail});
      }
      examiner_.require_coverage(result);
      certificate_.areas.push_back(result);
      options_.on_area(result);
    }
    examiner_.finish(certificate_);
    certificate_.interrupted = driver_.is_interrupted();
  }

 private:
  std::string obstacle_to(const Area& area) const {
    std::string reason = reason_to_leave_out(area, options_);
    if (!reason.empty()) return reason;
    const bool runs_text_model = area.kind == Area::Kind::model ||
                                 area.kind == Area::Kind::serving ||
                                 (area.kind == Area::Kind::part && area.name != "vision");
    if (runs_text_model && formats_.empty()) return "no format of experts is supported";
    // On the release such a port never selects, so the small topk of `mini` must not fail it.
    const bool is_excused = area.tier == Tier::sparse &&
                            !options_.areas.contains(std::string(area.name)) &&
                            certificate_.long_contexts() == LongContexts::refused;
    return is_excused ? "the port refuses long contexts" : "";
  }

  void add(AreaResult& result, const std::string& name, const std::function<CaseResult()>& run) {
    if (driver_.is_interrupted()) stop_ = "interrupted";
    const std::string& reason = obstacle_.empty() ? stop_ : obstacle_;
    if (!reason.empty()) return result.cases.push_back({.name = name, .detail = reason});

    const CaseResult& outcome = result.cases.emplace_back(run());
    if (outcome.failure == Failure::timeout) obstacle_ = "an earlier case ran out of time";
    const bool is_server = options_.subject == Subject::server;
    if (outcome.failure && is_server) obstacle_ = "an earlier case got no answer";
    if (outcome.status != CaseResult::Status::failed) return;
    if (options_.fail_fast) stop_ = "stopped by --fail-fast";
    if (examiner_.has_heard_port()) return;
    if (is_server) stop_ = "the server has not answered any request";
    if (++failures_unheard_ == most_failures_unheard) stop_ = "the port has not answered any job";
  }

  /// Why one case is no part of its area for this port; empty if it is.
  std::string excuse_for(const AreaResult& result, const ModelCase& plan) const {
    if (options_.tier && plan.tier > *options_.tier) return "above --tier";
    if (!plan.is_optional) return "";
    if (std::ranges::count(result.cases, CaseResult::Status::unsupported, &CaseResult::status) > 0)
      return "the port refuses the area";
    if (!plan.experts.empty() && std::ranges::count(formats_, plan.experts) == 0)
      return "the port refuses " + plan.experts;
    const bool refuses = certificate_.long_contexts() == LongContexts::refused;
    return plan.tier == Tier::sparse && refuses ? "the port refuses long contexts" : "";
  }

  static void excuse_refusal(AreaResult& result) {
    if (result.cases.back().status != CaseResult::Status::unsupported) return;
    result.left_out.push_back(result.cases.back());
    result.cases.pop_back();
  }

  void add_model(AreaResult& result, const ModelCase& plan) {
    const std::string excuse = excuse_for(result, plan);
    if (!excuse.empty()) return result.left_out.push_back({.name = plan.name(), .detail = excuse});
    add(result, plan.name(), [&] { return run_model(*result.area, plan); });
    if (plan.is_optional) excuse_refusal(result);
  }

  /// The other areas use the format that did best. Until one is answered, each is tried in turn.
  CaseResult run_model(const Area& area, const ModelCase& plan) {
    if (area.kind == Area::Kind::format) {
      const std::string experts(area.name);
      CaseResult result = examiner_.run_model(area, plan, experts);
      rank(experts, result);
      return result;
    }
    if (!plan.experts.empty()) return examiner_.run_model(area, plan, plan.experts);
    // The tower has no experts, but a port may load the whole checkpoint.
    if (plan.is_tile())
      return examiner_.run_model(area, plan, formats_.empty() ? "bf16" : formats_.front());
    CaseResult result;
    for (const std::string& experts : std::vector(formats_)) {
      result = examiner_.run_model(area, plan, experts);
      if (result.verdict && !standing_.contains(experts)) rank(experts, result);
      if (result.status != CaseResult::Status::unsupported || standing_.contains(experts)) break;
    }
    return result;
  }

  void rank(const std::string& experts, const CaseResult& result) {
    if (result.status == CaseResult::Status::unsupported) {
      std::erase(formats_, experts);
      return;
    }
    constexpr int untried = static_cast<int>(Verdict::wrong) + 1;
    standing_[experts] = result.verdict ? static_cast<int>(*result.verdict) : untried + 1;
    std::ranges::stable_sort(formats_, {}, [&](const std::string& format) {
      return std::pair(standing_.contains(format) ? standing_.at(format) : untried,
                       format != "fp8");
    });
  }

  Driver& driver_;
  const CertifyOptions& options_;
  Certificate& certificate_;
  Examiner examiner_;
  std::vector<std::string> formats_{"fp8", "bf16", "nvfp4"};
  std::map<std::string, int> standing_;  // lower is better
  std::string obstacle_;                 // to the rest of this area
  std::string stop_;                     // to everything
  Index failures_unheard_ = 0;
};

}  // namespace

void validate(const CertifyOptions& options) {
  for (const std::string& name : options.areas) area_named(name, options.subject);
  for (const std::string& name : options.skipped) {
    area_named(name, options.subject);
    if (options.areas.contains(name)) {
      throw InputError("{} is in both --areas and --skip, expected it in one", name);
    }
  }
  bool has_format = options.subject == Subject::server;
  const Tier tier = options.tier.value_or(Tier::none);
  for (const Area& area : areas(options.subject)) {
    const bool is_run = reason_to_leave_out(area, options).empty();
    has_format |= is_run && area.kind == Area::Kind::format;
    if (is_run || !area.is_needed || area.tier > tier) continue;
    throw InputError("--tier {} needs the area {}, expected it to be run", name_of(tier),
                     area.name);
  }
  if (options.tier && !has_format) {
    throw InputError("--tier needs one of the areas bf16, fp8 and nvfp4, expected it to be run");
  }
  if (!options.tokenizer.empty()) text::open_tokenizer(options.tokenizer).spec();
}

Certificate certify_port(Driver& driver, const CertifyOptions& options) {
  validate(options);
  Certificate certificate{
      .subject = options.subject,
      .command = driver.command(),
      .date = fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(std::time(nullptr))),
      .seed = options.seed,
      .real_widths = options.real_widths,
      .profile = options.profile,
      .tokenizer = options.tokenizer.empty() ? "synthetic" : options.tokenizer,
      .required = options.required,
      .required_tier = options.tier.value_or(options.areas.empty() ? Tier::brief : Tier::none),
      .required_areas = options.areas};
  Session(driver, options, certificate).run();
  return certificate;
}

}  // namespace step5::certify
