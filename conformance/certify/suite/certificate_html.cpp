// The values for certificate.html, a page without scripts.
#include <fmt/format.h>

#include "conformance/certify/suite/certificate.hpp"
#include "conformance/report/page.hpp"
#include "golden/recorder.hpp"

namespace step5::certify {
namespace {

constexpr const char* certificate_page =
#include "certificate.html.inc"
    ;

std::string_view badge_kind(bool is_good, bool is_bad) {
  return is_good ? "good" : is_bad ? "bad" : "open";
}

std::string address_of(const Path& path) {
  std::string address;
  for (const unsigned char c : path.string()) {
    const bool is_plain = std::isalnum(c) != 0 || c == '/' || c == '.' || c == '-';
    address += is_plain ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return address;
}

Json case_values(const CaseResult& result, const Path& folder) {
  return {{"name", result.name},
          {"kind", badge_kind(result.status == CaseResult::Status::passed,
                              result.status == CaseResult::Status::failed)},
          {"label", result.label()},
          {"detail", result.detail},
          {"log", result.log.empty() ? "" : address_of(folder / result.log)},
          {"report", result.first ? address_of(folder / result.job / "check.html") : ""},
          {"evidence", result.evidence},
          {"log_tail", result.log_tail}};
}

Json area_values(const Certificate& certificate, const Path& folder) {
  Json all;
  bool has_opened = false;
  for (const AreaResult& result : certificate.areas) {
    const bool is_certified = result.status() == AreaResult::Status::certified;
    const bool has_failed = result.status() == AreaResult::Status::failed;
    all.push_back(
        {{"opens", has_failed && !std::exchange(has_opened, true)},
         {"name", result.area->name},
         {"kind", badge_kind(is_certified, has_failed)},
         {"label", is_certified ? name_of(result.verdict().value()) : name_of(result.status())},
         {"summary", is_certified ? std::string(result.area->what) : result.summary()}});
    for (const CaseResult& each : result.cases)
      all.back()["cases"].push_back(case_values(each, folder));
  }
  return all;
}

Json open_faults(const Certificate& certificate) {
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const auto& [fault, reason] : certificate.not_ruled_out) by_reason[reason].push_back(fault);
  Json all;
  for (const auto& [reason, faults] : by_reason) {
    all.push_back({{"faults", fmt::to_string(fmt::join(faults, ", "))}, {"reason", reason}});
  }
  return all;
}

Json weight_values(const Certificate& certificate) {
  Json all;
  const auto add = [&](const std::string& name, const FixtureRecord& record,
                       const std::string& remark) {
    all.push_back({{"name", name}, {"remark", remark}});
    for (const auto& [file, hash] : record.hashes) {
      all.back()["files"].push_back({{"file", file}, {"hash", hash}});
    }
  };
  for (const FixtureRecord& record : certificate.fixtures) add(record.name, record, "");
  for (const auto& [files, furthest] : certificate.own_weights) {
    add("The port's own " + files.name, files,
        fmt::format("Off by at most {:.1e} {}", furthest.relative_error, furthest.tensor));
  }
  return all;
}

}  // namespace

std::string certificate_html(const Certificate& certificate, const Path& folder) {
  Json page{{"headline", headline(certificate)},
            {"kind", badge_kind(certificate.passed(), true)},
            {"long_contexts", name_of(certificate.long_contexts())},
            {"about_long_contexts", describe(certificate.long_contexts())},
            {"areas", area_values(certificate, folder)},
            {"ruled_out", catalogue().size() - certificate.not_ruled_out.size()},
            {"faults", catalogue().size()},
            {"missing_taps", fmt::to_string(fmt::join(names_of(certificate.missing_taps()), ", "))},
            {"not_ruled_out", open_faults(certificate)},
            {"command", shell_text(certificate.command)},
            {"harness", fmt::format("step5 {}; arithmetic {}, trace {}, protocol {}", STEP5_VERSION,
                                    arithmetic_version, trace_version, protocol_version)},
            {"date", certificate.date},
            {"widths", certificate.real_widths ? "the real" : "narrow"},
            {"seed", certificate.seed},
            {"tokenizer", certificate.tokenizer},
            {"required", name_of(certificate.required)},
            {"declared", declarations(certificate.profile)},
            {"warnings", certificate.warnings},
            {"weights", weight_values(certificate)}};
  for (const auto& [what, reason] : certificate.not_exercised())
    page["not_exercised"].push_back({{"what", what}, {"reason", reason}});
  for (const auto& [name, version] : certificate.port_versions) {
    page["port_versions"].push_back(fmt::format("{} {}", name, version));
  }
  return fill_page(certificate_page, page);
}

}  // namespace step5::certify
