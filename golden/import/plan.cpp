#include "golden/import/plan.hpp"

#include <algorithm>

#include "ref_cpu/base/error.hpp"

namespace step5::dumps {
namespace {

using Layers = std::map<Index, Steps>;

[[noreturn]] void fail_unmatched(Dump& dump, const Source& source, const std::string& where = "") {
  throw InputError("{}: {} matches nothing in {}{}; the nearest is {}", source.origin,
                   source.describe(), dump.path().string(), where, dump.nearest(source));
}

TapId tap_in(const Config& config, const Target& target, Index layer) {
  if (target.layer >= first_stage_layer) return {*target.layer, target.tap};
  if (stage_of(target.tap) == Stage::output) return output_tap(config, target.tap);
  return {target.layer.value_or(layer), target.tap};
}

/// Layers that lack the rule's taps are passed over, since engines use one name for dense and MoE.
Layers layers_for(const Rule& rule, const Config& config, Dump& dump) {
  Layers layers = dump.find(rule.source);
  if (layers.empty() && !rule.optional) fail_unmatched(dump, rule.source);
  const std::vector<TapId> taps = taps_of(config);
  for (const Target& target : rule.targets) {
    std::erase_if(layers, [&](const auto& entry) {
      return !std::ranges::binary_search(taps, tap_in(config, target, entry.first));
    });
    if (!layers.empty() || rule.optional) continue;
    throw InputError("{}: matches only layers that lack {}, expected a tap of this model",
                     rule.source.origin, name_of(target.tap));
  }
  return layers;
}

}  // namespace

ContributionsByTap plan_import(const Map& map, const Config& config, Dump& dump) {
  ContributionsByTap plan;
  for (const Rule& rule : map.rules) {
    const bool has_positions = rule.placement.kind == Placement::Kind::dumped;
    const Layers addends = rule.plus ? dump.find(*rule.plus) : Layers();
    const Layers positions = has_positions ? dump.find(rule.placement.source) : Layers();
    for (const auto& [layer, steps] : layers_for(rule, config, dump)) {
      Contribution part{.rule = &rule, .steps = steps};
      if (rule.plus) part.plus = steps_in(dump, *rule.plus, addends, layer);
      if (has_positions) part.positions = steps_in(dump, rule.placement.source, positions, layer);
      for (const Target& target : rule.targets) {
        part.target = target;
        plan[tap_in(config, target, layer)].push_back(part);
      }
    }
  }
  if (!plan.empty()) return plan;
  throw InputError("{}: no rule matches anything in {}, expected at least one tap", map.origin,
                   dump.path().string());
}

Steps steps_in(Dump& dump, const Source& source, const Layers& layers, Index layer) {
  const auto found = layers.find(source.has(layer_number) ? layer : 0);
  if (found != layers.end()) return found->second;
  fail_unmatched(dump, source, source.has(layer_number) ? fmt::format(" for layer {}", layer) : "");
}

std::vector<Index> joined_ids(Dump& dump, const Source& source, const Steps& steps) {
  std::vector<Index> all;
  for (const auto& [step, items] : steps) {
    const std::vector<Index> ids = dump.read_ids(source, items.front());
    for (const Item& item : std::span(items).subspan(1)) {
      if (dump.read_ids(source, item) == ids) continue;
      throw InputError("{}: differs from rank 0, expected the same ids on every rank",
                       item.describe());
    }
    all.insert(all.end(), ids.begin(), ids.end());
  }
  return all;
}

}  // namespace step5::dumps
