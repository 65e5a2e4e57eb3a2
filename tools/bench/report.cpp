#include "tools/bench/report.hpp"

#include <fmt/core.h>

#include "ref_cpu/base/json.hpp"

namespace step5::bench {
namespace {

constexpr const char* row_format = "{:<46}{:>9}{:>9}{:>9}  {:<19}{:>8}{:>9}  {:<23}{}";

std::string figure(double value) {
  return std::isnan(value) ? "-" : fmt::format("{:.{}f}", value, value < 1000 ? 2 : 0);
}

/// Empty without a target, and if the peer that it is set by was skipped.
std::optional<bool> meets_target(const Measurement& line) {
  if (!std::isnan(line.most_time)) return line.ours <= line.most_time;
  if (!std::isnan(line.least_rate)) return line.ours >= line.least_rate;
  if (std::isnan(line.least_speedup) || std::isnan(line.peers)) return std::nullopt;
  return line.speedup() >= line.least_speedup;
}

std::string target_text(const Measurement& line) {
  const std::optional<bool> met = meets_target(line);
  const char* outcome = !met ? "skipped" : *met ? "met" : "missed";
  if (!std::isnan(line.most_time)) {
    return fmt::format("≤ {} {}: {}", figure(line.most_time), line.unit, outcome);
  }
  if (!std::isnan(line.least_rate))
    return fmt::format("≥ {}: {}", figure(line.least_rate), outcome);
  if (std::isnan(line.least_speedup)) return "-";
  return fmt::format("speed ≥ {}: {}", figure(line.least_speedup), outcome);
}

OrderedJson text_or_null(const std::string& text) {
  return text.empty() ? OrderedJson() : OrderedJson(text);
}

OrderedJson line_json(const Measurement& line) {
  const std::optional<bool> met = meets_target(line);
  return {{"work", line.work},
          {"unit", line.unit},
          {"ours", line.ours},
          {"peer", text_or_null(line.peer)},
          {"peers", line.peers},
          {"floor", line.floor},
          {"speed", line.speedup()},
          {"over_floor", line.ours / line.floor},
          {"least_speed", line.least_speedup},
          {"most_time", line.most_time},
          {"least_rate", line.least_rate},
          {"met", met ? OrderedJson(*met) : OrderedJson()}};
}

}  // namespace

std::string table_heading() {
  return fmt::format(row_format, "work (medians)", "ours", "peer's", "floor", "unit", "speed",
                     "× floor", "target", "peer\n");
}

std::string table_rows(const std::vector<Measurement>& lines) {
  std::string text;
  for (const Measurement& line : lines) {
    text += fmt::format(row_format, line.work, figure(line.ours), figure(line.peers),
                        figure(line.floor), line.unit, figure(line.speedup()),
                        figure(line.ours / line.floor), target_text(line),
                        line.peer.empty() ? "-" : line.peer);
    text += '\n';
  }
  return text;
}

std::string card_text(const Card& card) {
  const auto [bytes, operations] = card.ceilings;
  return fmt::format("device: {}\nceilings: copy {:.2f} TB/s; cuBLAS {}\n", card.name, bytes / 1e12,
                     std::isnan(operations) ? "skipped, so floors and targets count bytes only"
                                            : fmt::format("{:.0f} TFLOP/s", operations / 1e12));
}

std::string results_json(const std::vector<SectionResult>& sections,
                         const std::optional<Card>& card) {
  OrderedJson json{{"format", "step5-bench"}, {"version", 1}, {"device", nullptr}};
  if (card) {
    json["device"] = {{"name", card->name},
                      {"bytes_per_second", card->ceilings.bytes},
                      {"operations_per_second", card->ceilings.operations}};
  }
  for (const SectionResult& section : sections) {
    OrderedJson lines = OrderedJson::array();
    for (const Measurement& line : section.lines) lines.push_back(line_json(line));
    json["sections"][section.name] = {{"skipped", text_or_null(section.skipped)}, {"lines", lines}};
  }
  return to_text(json);
}

}  // namespace step5::bench
