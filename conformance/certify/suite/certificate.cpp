// The rules by which cases make areas, and areas make tiers.
#include "conformance/certify/suite/certificate.hpp"

#include <fmt/format.h>

namespace step5::certify {

std::string_view name_of(CaseResult::Status status) {
  constexpr std::array<std::string_view, 5> names{"passed", "failed", "unsupported", "incomplete",
                                                  "not run"};
  return names.at(static_cast<int>(status));
}

std::string_view name_of(AreaResult::Status status) {
  constexpr std::array<std::string_view, 3> names{"certified", "not certified", "failed"};
  return names.at(static_cast<int>(status));
}

std::string_view name_of(LongContexts answer) {
  constexpr std::array<std::string_view, 6> names{"not tried", "correct",        "refused",
                                                  "imprecise", "silently wrong", "no answer"};
  return names.at(static_cast<int>(answer));
}

std::string_view describe(LongContexts answer) {
  constexpr std::array<std::string_view, 6> sentences{
      "Nothing is known of the port past 4,104 tokens.",
      "The port answers correctly past 4,104 tokens.",
      "The port says that it does not support more than 4,104 tokens, or not as many as were "
      "asked.",
      "The port answers past 4,104 tokens, but less precisely than was required.",
      "The port accepts more than 4,104 tokens and gives wrong answers without a word.",
      "Past 4,104 tokens the port neither answers nor refuses: it fails."};
  return sentences.at(static_cast<int>(answer));
}

std::string_view CaseResult::label() const {
  if (failure) return name_of(*failure);
  const bool is_settled = status == Status::passed || status == Status::failed;
  return verdict && is_settled ? name_of(*verdict) : name_of(status);
}

const CaseResult* AreaResult::obstacle() const {
  auto found = std::ranges::find(cases, CaseResult::Status::failed, &CaseResult::status);
  if (found == cases.end()) {
    found = std::ranges::find_if(
        cases, [](const CaseResult& each) { return each.status != CaseResult::Status::passed; });
  }
  return found == cases.end() ? nullptr : &*found;
}

AreaResult::Status AreaResult::status() const {
  const CaseResult* first = obstacle();
  if (first == nullptr && !cases.empty()) return Status::certified;
  const bool has_failed = first != nullptr && first->status == CaseResult::Status::failed;
  return has_failed ? Status::failed : Status::not_certified;
}

std::optional<Verdict> AreaResult::verdict() const {
  std::optional<Verdict> worst;
  for (const CaseResult& each : cases) {
    if (each.status != CaseResult::Status::incomplete) worst = std::max(worst, each.verdict);
  }
  return worst;
}

std::string AreaResult::summary() const {
  const Index passed = std::ranges::count(cases, CaseResult::Status::passed, &CaseResult::status);
  const CaseResult* first = obstacle();
  const std::string count = fmt::format("{} of {} passed", passed, cases.size());
  if (first == nullptr) return cases.size() == 1 ? cases.front().detail : count;
  const bool names_itself = first->verdict && first->status == CaseResult::Status::failed;
  const std::string why =
      names_itself ? first->detail : fmt::format("{}: {}", first->label(), first->detail);
  const bool is_uniform = std::ranges::all_of(
      cases, [&](const CaseResult& each) { return each.detail == first->detail; });
  return is_uniform ? why : fmt::format("{}; {}: {}", count, first->name, why);
}

std::optional<Verdict> Certificate::verdict() const {
  std::optional<Verdict> worst;
  for (const AreaResult& result : areas) worst = std::max(worst, result.verdict());
  return worst;
}

Tier Certificate::tier() const {
  Tier reached = Tier::sparse;
  bool has_format = subject == Subject::server;
  for (const AreaResult& result : areas) {
    const Area& area = *result.area;
    const bool is_certified = result.status() == AreaResult::Status::certified;
    has_format |= area.kind == Area::Kind::format && is_certified;
    const bool denies =
        result.status() == AreaResult::Status::failed || (area.is_needed && !is_certified);
    if (denies && area.tier != Tier::none) {
      reached = std::min(reached, static_cast<Tier>(static_cast<int>(area.tier) - 1));
    }
  }
  return has_format ? reached : Tier::none;
}

LongContexts Certificate::long_contexts() const {
  const auto result =
      std::ranges::find(areas, &area_named("long-context", subject), &AreaResult::area);
  if (result == areas.end()) return LongContexts::not_tried;
  // The later areas of the tier take the same path, so they count once the port has answered here.
  const bool is_wrong = std::ranges::any_of(areas, [](const AreaResult& each) {
    return each.area->tier == Tier::sparse && each.verdict() == Verdict::wrong;
  });
  if (is_wrong && result->verdict()) return LongContexts::silently_wrong;
  const CaseResult* first = result->obstacle();
  if (first == nullptr) return LongContexts::correct;
  if (first->failure == Failure::interrupted) return LongContexts::not_tried;
  if (first->failure) return LongContexts::no_answer;
  if (first->status == CaseResult::Status::failed) return LongContexts::imprecise;
  const bool refused = first->status == CaseResult::Status::unsupported;
  return refused ? LongContexts::refused : LongContexts::not_tried;
}

std::vector<Tap> Certificate::missing_taps() const {
  std::set<Tap> taps;
  for (const AreaResult& result : areas) {
    for (const CaseResult& each : result.cases) {
      taps.insert(each.missing_taps.begin(), each.missing_taps.end());
    }
  }
  return in_model_order(taps);
}

std::vector<Omission> Certificate::not_exercised() const {
  std::vector<Omission> all;
  for (const Area& area : certify::areas(subject)) {
    const std::string name(area.name);
    const auto result = std::ranges::find(areas, &area, &AreaResult::area);
    if (result == areas.end()) {
      all.push_back({name, "run only when --areas names it"});
    } else if (result->status() == AreaResult::Status::not_certified) {
      all.push_back({name, result->summary()});
    } else {
      for (const CaseResult& each : result->left_out)
        all.push_back({name + "/" + each.name, each.detail});
    }
  }
  if (subject == Subject::server) {
    for (const char* what : {"nvfp4", "drafts", "harsh", "more than two layers", "text",
                             "multi-token prediction", "the vision tower"})
      all.push_back({what, "needs the port protocol"});
  }
  if (!real_widths) all.push_back({"the release's widths", "needs --widths real"});
  for (const char* what : {"the real weights", "decoding and resampling images"})
    all.push_back({what, "no area has it"});
  return all;
}

std::string Certificate::shortfall() const {
  if (interrupted) return "interrupted";
  std::vector<std::string_view> failed;
  std::vector<std::string_view> lacking;
  for (const AreaResult& result : areas) {
    if (result.status() == AreaResult::Status::failed) failed.push_back(result.area->name);
    if (result.status() == AreaResult::Status::not_certified &&
        required_areas.contains(std::string(result.area->name))) {
      lacking.push_back(result.area->name);
    }
  }
  if (!failed.empty()) return fmt::format("failed in {}", fmt::join(failed, ", "));
  if (!lacking.empty()) return fmt::format("not certified in {}", fmt::join(lacking, ", "));
  if (tier() < required_tier) return fmt::format("short of the tier {}", name_of(required_tier));
  return "";
}

}  // namespace step5::certify
