#include <fmt/format.h>

#include <algorithm>

#include "golden/converter/traps.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/ranges.hpp"

namespace step5::converter {
namespace {

constexpr std::size_t most_lines = 20;  // of one kind, on a terminal

std::string size_text(Index bytes) {
  const auto size = static_cast<double>(bytes);
  if (size >= 1e9) return fmt::format("{:.1f} GB", size / 1e9);
  return size >= 1e6 ? fmt::format("{:.1f} MB", size / 1e6) : fmt::format("{:.1f} kB", size / 1e3);
}

std::string feed_forward_text(const LayerSurvey& layer) {
  const std::string note = layer.assumed ? " (by the config)" : "";
  if (!layer.kind.moe) return fmt::format("dense, {}{}", layer.feed_forward, note);
  const std::vector<std::string>& s = layer.stacks;
  const std::string stacks = s[0] == s[1] && s[1] == s[2]
                                 ? s[0]
                                 : fmt::format("{} gate, {} up, {} down", s[0], s[1], s[2]);
  return fmt::format("MoE, {} experts, {} shared{}", stacks, layer.feed_forward, note);
}

std::string attention_text(const LayerSurvey& layer) {
  return fmt::format("{} attention, {}", layer.kind.full_attention ? "full" : "sliding",
                     layer.attention);
}

/// A line for each different description, with the layers that it fits.
std::string schedule_text(const std::vector<LayerSurvey>& layers,
                          std::string (*describe)(const LayerSurvey&)) {
  std::vector<std::string> in_order;
  std::map<std::string, std::vector<Index>> members;
  for (Index index = 0; index < std::ssize(layers); ++index) {
    const std::string description = describe(layers[index]);
    if (!members.contains(description)) in_order.push_back(description);
    members[description].push_back(index);
  }
  std::string text;
  for (const std::string& description : in_order) {
    const std::vector<Index>& same = members[description];
    text += fmt::format("  {:>3} x {}: {}\n", same.size(), description, as_ranges(same));
  }
  return text;
}

std::string model_text(const Inspection& found) {
  const Config& c = *found.config;
  std::string text =
      fmt::format("{} layers, hidden size {}, vocabulary {}, {} experts with {} for each token\n",
                  c.layers.size(), c.hidden, c.vocabulary, c.experts, c.slots);
  text += schedule_text(found.layers, attention_text);
  text += schedule_text(found.layers, feed_forward_text);
  const auto line = [&](std::string_view label, Tally tally) {
    text +=
        fmt::format("{:<34}{:>6} tensors {:>10}\n", label, tally.tensors, size_text(tally.bytes));
  };
  line("text model",
       {found.experts.tensors + found.rest.tensors, found.experts.bytes + found.rest.bytes});
  line("  routed experts", found.experts);
  line("  the rest", found.rest);
  line("  present", found.present);
  for (const PartSurvey& part : found.parts) line(part.name + ": " + part.state, part.expected);
  for (const auto& [kind, tally] : found.skipped) {
    const std::string_view prefix = kind == "vision"                   ? "vision"
                                    : kind == "multi-token prediction" ? "mtp."
                                                                       : "-";
    const bool is_checked = std::ranges::any_of(found.parts, [&](const PartSurvey& part) {
      return part.name.starts_with(prefix) && part.state != "absent";
    });
    if (!is_checked) line("skipped: " + kind, tally);
  }
  return text;
}

std::string findings_text(std::string_view label, const std::vector<std::string>& findings) {
  std::string text;
  for (std::size_t i = 0; i < std::min(findings.size(), most_lines); ++i) {
    text += fmt::format("{}: {}\n", label, printable(findings[i]));
  }
  if (findings.size() <= most_lines) return text;
  return text + fmt::format("{}: {} more; --json lists all\n", label, findings.size() - most_lines);
}

std::string status_of(const Inspection& found) {
  if (!found.mismatches.empty()) return "mismatched";
  return found.missing.empty() ? "complete" : "incomplete";
}

OrderedJson tally_json(Tally tally) { return {{"tensors", tally.tensors}, {"bytes", tally.bytes}}; }

OrderedJson layer_json(const LayerSurvey& layer, std::size_t index) {
  OrderedJson stacks;
  if (layer.kind.moe) {
    stacks = {{"gate", layer.stacks[0]}, {"up", layer.stacks[1]}, {"down", layer.stacks[2]}};
  }
  return {{"layer", index},
          {"attention", layer.kind.full_attention ? "full" : "sliding"},
          {"attention_format", layer.attention},
          {"feed_forward", layer.kind.moe ? "moe" : "dense"},
          {"feed_forward_format", layer.feed_forward},
          {"experts", stacks},
          {"assumed", layer.assumed}};
}

}  // namespace

std::string terminal_report(const Inspection& inspection) {
  Index bytes = 0;
  for (const ShardSurvey& shard : inspection.shards) bytes += shard.bytes;
  return (inspection.config ? model_text(inspection) : "") +
         findings_text("skipped shard", inspection.unlisted_shards) +
         findings_text("warning", inspection.warnings) +
         findings_text("missing", inspection.missing) +
         findings_text("mismatch", inspection.mismatches) +
         fmt::format("{}: {}; {} of {} shards whole, {}\n", printable(inspection.path),
                     status_of(inspection),
                     std::ranges::count(inspection.shards, "whole", &ShardSurvey::state),
                     inspection.shards.size(), size_text(bytes));
}

std::string json_report(const Inspection& inspection) {
  OrderedJson layers = OrderedJson::array();
  for (const LayerSurvey& layer : inspection.layers) {
    layers.push_back(layer_json(layer, layers.size()));
  }
  OrderedJson shards = OrderedJson::array();
  for (const auto& [name, state, bytes] : inspection.shards) {
    shards.push_back({{"name", name}, {"state", state}, {"bytes", bytes}});
  }
  OrderedJson skipped = OrderedJson::object();
  for (const auto& [kind, tally] : inspection.skipped) skipped[kind] = tally_json(tally);
  OrderedJson parts = OrderedJson::object();
  for (const auto& [name, state, expected, present] : inspection.parts)
    parts[name] = {
        {"state", state}, {"expected", tally_json(expected)}, {"present", tally_json(present)}};
  return to_text({{"format", "step5-inspect"},
                  {"version", 1},
                  {"status", status_of(inspection)},
                  {"missing", inspection.missing},
                  {"mismatches", inspection.mismatches},
                  {"warnings", inspection.warnings},
                  {"sizes",
                   {{"experts", tally_json(inspection.experts)},
                    {"rest", tally_json(inspection.rest)},
                    {"present", tally_json(inspection.present)}}},
                  {"skipped", skipped},
                  {"parts", parts},
                  {"unlisted_shards", inspection.unlisted_shards},
                  {"layers", layers},
                  {"shards", shards}});
}

}  // namespace step5::converter
