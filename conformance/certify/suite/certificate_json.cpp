#include "conformance/certify/suite/certificate.hpp"
#include "golden/recorder.hpp"
#include "ref_cpu/base/json.hpp"

namespace step5::certify {
namespace {

constexpr int certificate_version = 1;

template <class Named>
OrderedJson name_or_null(const std::optional<Named>& value) {
  return value ? OrderedJson(name_of(*value)) : nullptr;
}

OrderedJson text_or_null(const std::string& text) {
  return text.empty() ? nullptr : OrderedJson(text);
}

OrderedJson case_json(const CaseResult& result) {
  OrderedJson first;
  if (result.first) {
    const std::vector<const Fault*>& causes = result.first->causes;
    first = {{"tap", result.first->tap},
             {"position", result.first->positions.front()},
             {"cause", causes.empty() ? nullptr : OrderedJson(causes.front()->id)}};
  }
  return {{"name", result.name},
          {"status", name_of(result.status)},
          {"verdict", name_or_null(result.verdict)},
          {"failure", name_or_null(result.failure)},
          {"detail", result.detail},
          {"first", first},
          {"evidence", text_or_null(result.evidence)},
          {"fixture", text_or_null(result.fixture)},
          {"missing_taps", names_of(in_model_order(result.missing_taps))},
          {"port_seconds", std::round(result.port_seconds * 1000) / 1000},
          {"log", text_or_null(result.log)},
          {"log_tail", text_or_null(result.log_tail)},
          {"job", text_or_null(result.job)}};
}

OrderedJson area_json(const AreaResult& result) {
  OrderedJson cases = OrderedJson::array();
  for (const CaseResult& each : result.cases) cases.push_back(case_json(each));
  // A good verdict is not written beside a failure that it has no part in.
  const CaseResult* obstacle = result.obstacle();
  const bool is_settled = obstacle == nullptr || (obstacle->status == CaseResult::Status::failed &&
                                                  obstacle->verdict && !obstacle->failure);
  return {{"name", result.area->name},
          {"status", name_of(result.status())},
          {"verdict", is_settled ? name_or_null(result.verdict()) : nullptr},
          {"summary", result.summary()},
          {"cases", cases}};
}

OrderedJson record_json(const FixtureRecord& record) {
  return {{"name", record.name}, {"experts", record.experts}, {"xxh3", record.hashes}};
}

OrderedJson profile_json(const Profile& profile) {
  if (profile.name.empty() && declarations(profile).empty()) return nullptr;
  return {{"name", profile.name}, {"declares", declarations(profile)}};
}

}  // namespace

std::string certificate_json(const Certificate& certificate) {
  OrderedJson results = OrderedJson::array();
  for (const AreaResult& result : certificate.areas) results.push_back(area_json(result));
  OrderedJson fixtures = OrderedJson::array();
  for (const FixtureRecord& record : certificate.fixtures) fixtures.push_back(record_json(record));
  OrderedJson own_weights = OrderedJson::array();
  for (const auto& [files, furthest] : certificate.own_weights) {
    own_weights.push_back(record_json(files));
    own_weights.back()["furthest"] = {{"tensor", text_or_null(furthest.tensor)},
                                      {"relative_error", furthest.relative_error}};
  }
  OrderedJson faults = OrderedJson::array();
  for (const auto& [fault, reason] : certificate.not_ruled_out) {
    faults.push_back({{"fault", fault}, {"reason", reason}});
  }
  OrderedJson omissions = OrderedJson::array();
  for (const auto& [what, reason] : certificate.not_exercised())
    omissions.push_back({{"what", what}, {"reason", reason}});
  const bool is_settled = certificate.passed() || certificate.verdict() > certificate.required;
  return to_text({{"format", "step5-certificate"},
                  {"version", certificate_version},
                  {"passed", certificate.passed()},
                  {"verdict", is_settled ? name_or_null(certificate.verdict()) : nullptr},
                  {"tier", name_of(certificate.tier())},
                  {"long_contexts", name_of(certificate.long_contexts())},
                  {"summary", headline(certificate)},
                  {"interrupted", certificate.interrupted},
                  {"required",
                   {{"verdict", name_of(certificate.required)},
                    {"tier", name_of(certificate.required_tier)},
                    {"areas", certificate.required_areas}}},
                  {"date", certificate.date},
                  {"subject", certificate.subject == Subject::server ? "server" : "port"},
                  {"command", certificate.command},
                  {"versions",
                   {{"step5", STEP5_VERSION},
                    {"arithmetic", arithmetic_version},
                    {"trace", trace_version},
                    {"protocol", protocol_version},
                    {"port", certificate.port_versions}}},
                  {"seed", certificate.seed},
                  {"widths", certificate.real_widths ? "real" : "narrow"},
                  {"tokenizer", certificate.tokenizer},
                  {"profile", profile_json(certificate.profile)},
                  {"fixtures", fixtures},
                  {"own_weights", own_weights},
                  {"coverage",
                   {{"faults", catalogue().size()},
                    {"not_ruled_out", faults},
                    {"not_exercised", omissions},
                    {"missing_taps", names_of(certificate.missing_taps())}}},
                  {"warnings", certificate.warnings},
                  {"areas", results}});
}

}  // namespace step5::certify
