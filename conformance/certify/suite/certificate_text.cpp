// The certificate on a terminal, and as JUnit.
#include <fmt/format.h>

#include "conformance/certify/suite/certificate.hpp"
#include "conformance/report/junit.hpp"
#include "conformance/report/markup.hpp"

namespace step5::certify {
namespace {

constexpr std::size_t failures_shown = 3;

std::string failure_text(const AreaResult& result, const CaseResult& failed, const Path& folder) {
  std::string text = fmt::format("\n{}, {}: ", result.area->name, failed.name);
  text += failed.evidence.empty() ? fmt::format("{}: {}\n", failed.label(), one_line(failed.detail))
                                  : plain_lines(failed.evidence);
  if (failed.failure) text += plain_lines(failed.log_tail, "  | ");
  return text + fmt::format("  job      {}\n  log      {}\n",
                            one_line((folder / failed.job).string()),
                            one_line((folder / failed.log).string()));
}

/// One fault fails most areas in the same way, so each way is shown once.
std::string failures_text(const Certificate& certificate, const Path& folder) {
  std::string text;
  std::set<std::string> shown;
  for (const AreaResult& result : certificate.areas) {
    if (result.status() != AreaResult::Status::failed || shown.size() == failures_shown) continue;
    const CaseResult& failed = *result.obstacle();
    const std::string_view way = failed.first     ? name_of(failed.first->id.tap)
                                 : failed.failure ? failed.label()
                                                  : result.area->name;
    if (shown.emplace(way).second) text += failure_text(result, failed, folder);
  }
  return text;
}

JunitCase junit_case(std::string_view area, const CaseResult& result) {
  JunitCase test{.class_name = fmt::format("step5.certify.{}", area),
                 .name = result.name,
                 .message = one_line(result.detail),
                 .seconds = result.port_seconds};
  if (result.status == CaseResult::Status::failed) {
    test.outcome = result.failure ? "error" : "failure";
    test.type = result.label();
    test.details = result.evidence;
    test.output = result.log_tail;
  } else if (result.status != CaseResult::Status::passed) {
    test.outcome = "skipped";
    test.message = fmt::format("{}: {}", result.label(), test.message);
  }
  return test;
}

}  // namespace

std::string headline(const Certificate& certificate) {
  const Tier tier = certificate.tier();
  std::string reach =
      tier == Tier::none ? "no tier" : fmt::format("tier {}, {}", name_of(tier), reach_of(tier));
  for (const Accepted& accepted : certificate.profile.accepted) {
    if (accepted.fault->verdict == Verdict::wrong)
      reach += fmt::format("; but for {}", accepted.fault->id);
  }
  if (!certificate.passed()) return fmt::format("FAIL: {}; {}", certificate.shortfall(), reach);
  return fmt::format(
      "PASS: {} in {} of {} areas; {}", name_of(certificate.verdict().value()),
      std::ranges::count(certificate.areas, AreaResult::Status::certified, &AreaResult::status),
      certificate.areas.size(), reach);
}

std::string area_line(const AreaResult& result) {
  const bool is_certified = result.status() == AreaResult::Status::certified;
  const bool has_failed = result.status() == AreaResult::Status::failed;
  return fmt::format("{:<15}{:<15}{}\n", result.area->name,
                     is_certified ? name_of(result.verdict().value())
                     : has_failed ? "FAILED"
                                  : name_of(result.status()),
                     one_line(result.summary()));
}

std::string closing_text(const Certificate& certificate, const Path& folder) {
  std::string text = failures_text(certificate, folder);
  text += fmt::format("\nLong contexts: {}. {}\n", name_of(certificate.long_contexts()),
                      describe(certificate.long_contexts()));
  text += fmt::format("Coverage: {} of the {} catalogued faults are ruled out.\n",
                      catalogue().size() - certificate.not_ruled_out.size(), catalogue().size());
  if (const std::vector<Tap> taps = certificate.missing_taps(); !taps.empty()) {
    text += fmt::format("Taps left out: {}\n", fmt::join(names_of(taps), ", "));
  }
  std::vector<std::string> omitted;
  for (const Omission& omission : certificate.not_exercised()) omitted.push_back(omission.what);
  text += fmt::format("Not exercised: {}\n", fmt::join(omitted, ", "));
  for (const std::string& line : declarations(certificate.profile)) {
    text += fmt::format("Declared: {}\n", one_line(line));
  }
  for (const auto& [files, furthest] : certificate.own_weights) {
    text += fmt::format("Own weights for {}: off by at most {:.1e}\n", files.name,
                        furthest.relative_error);
  }
  return text + fmt::format("Certificate: {}\n\n{}\n",
                            one_line((folder / "certificate.html").string()),
                            headline(certificate));
}

// A suite for each area, and one for the whole, which fails when skipped areas were required.
std::string certificate_junit(const Certificate& certificate) {
  std::vector<JunitSuite> suites;
  for (const AreaResult& result : certificate.areas) {
    JunitSuite& suite = suites.emplace_back(JunitSuite{std::string(result.area->name)});
    for (const CaseResult& each : result.cases) suite.cases.push_back(junit_case(suite.name, each));
  }
  suites.push_back({"certificate",
                    {{.class_name = "step5.certify.certificate",
                      .name = "required",
                      .outcome = certificate.passed() ? "" : "failure",
                      .type = "certificate",
                      .message = headline(certificate),
                      .seconds = 0}}});
  return junit_xml("step5 certify", suites);
}

}  // namespace step5::certify
