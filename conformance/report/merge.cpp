#include "conformance/report/merge.hpp"

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/whole_input.hpp"

namespace step5 {
namespace {

struct ShardReport {
  Path file;
  Report report;
};

std::vector<ShardReport> read_in_order(const std::vector<Path>& files) {
  std::vector<ShardReport> parts;
  for (const Path& file : files) {
    parts.push_back({file, parse_json_report(read_document(file), file.string())});
    const auto& [first_file, first] = parts.front();
    const Report& report = parts.back().report;
    if (!report.part)
      throw InputError("{}: is no shard's report, expected one from check --shard", file.string());
    if (report.part->shard.count != first.part->shard.count ||
        report.part->fingerprint != first.part->fingerprint || report.declared != first.declared ||
        report.sample != first.sample) {
      throw InputError(
          "{}: is from another check than {}, expected the same trace, layers, profile and number "
          "of shards",
          file.string(), first_file.string());
    }
  }
  const auto index_of = [](const ShardReport& part) { return part.report.part->shard.index; };
  std::ranges::stable_sort(parts, {}, index_of);
  if (const auto twice = std::ranges::adjacent_find(parts, {}, index_of); twice != parts.end()) {
    throw InputError("{}: repeats shard {} of {}, expected each shard once", twice[1].file.string(),
                     index_of(*twice), twice->file.string());
  }
  Positions present(parts.size());
  std::ranges::transform(parts, present.begin(), index_of);
  const Index count = parts.front().report.part->shard.count;
  const Positions absent = without(position_range(0, count), present);
  if (absent.empty()) return parts;
  throw InputError("shard {} of {} is missing, expected a report from each", ranges_text(absent),
                   count);
}

template <class Item>
void append(std::vector<Item>& items, const std::vector<Item>& more) {
  items.insert(items.end(), more.begin(), more.end());
}

void append_new(std::vector<std::string>& items, const std::vector<std::string>& more) {
  for (const std::string& item : more) {
    if (std::ranges::count(items, item) == 0) items.push_back(item);
  }
}

}  // namespace

void append_findings(Report& whole, const Report& later) {
  whole.verdict = std::max(whole.verdict, later.verdict);
  for (const Finding& finding : later.findings) {
    // A single run reports a NaN once.
    if (finding.is_non_finite && std::ranges::any_of(whole.findings, &Finding::is_non_finite))
      continue;
    whole.findings.push_back(finding);
  }
  append(whole.taps, later.taps);
  append(whole.skipped, later.skipped);
  append(whole.weight_errors, later.weight_errors);
  append_new(whole.missing_weights, later.missing_weights);
  append_new(whole.warnings, later.warnings);
  append_new(whole.freedoms, later.freedoms);
}

Report merge_reports(const std::vector<Path>& files) {
  const std::vector<ShardReport> parts = read_in_order(files);
  Report whole = parts.front().report;
  std::vector<FaultTrial> trials = whole.part->trials;
  whole.part.reset();
  for (const auto& [file, report] : std::span(parts).subspan(1)) {
    append_findings(whole, report);
    continue_trials(trials, report.part->trials);
  }
  // The first shard may have found something in rows that no shard judges.
  std::ranges::stable_sort(whole.findings, {}, &Finding::id);
  std::ranges::stable_sort(whole.taps, {}, &TapResult::id);
  if (whole.taps.empty()) {
    throw InputError("{}: no tap has its weights in any shard, expected at least one", whole.trace);
  }
  conclude(whole, trials);
  return whole;
}

}  // namespace step5
