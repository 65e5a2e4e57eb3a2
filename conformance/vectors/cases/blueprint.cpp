#include "conformance/vectors/cases/blueprint.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5::vectors {
namespace {

const Blueprints& all_blueprints() {
  static const Blueprints all = [] {
    Blueprints list;
    for (const auto some :
         {norm_blueprints, elementwise_blueprints, product_blueprints, routing_blueprints,
          indexer_blueprints, selector_blueprints, attention_blueprints, part_blueprints}) {
      std::ranges::move(some(), std::back_inserter(list));
    }
    return list;
  }();
  return all;
}

std::string id_of(const Blueprint& blueprint, std::string_view size) {
  return fmt::format("{}/{}/{}", blueprint.op, size, blueprint.name);
}

Config config_of(std::string_view size, const Selection& selection) {
  if (size == "custom") return open_config(selection.model);
  const auto parsed = [](std::string_view name) {
    return parse_config(fixture_config(name), "a fixture");
  };
  Config config = parsed(size == "small" ? "mini" : "full");
  config.parts.tower = parsed(size == "small" ? "mini-vision" : "lean-vision").parts.tower;
  return config;
}

bool model_has(const Config& config, const std::string& op) {
  if (op.starts_with("vision-")) return config.parts.tower.blocks > 0;
  const std::set<std::string> of_indexer{"scaled-linear",   "layer-norm-rope", "summarize",
                                         "region-scores",   "select-regions",  "score-and-select",
                                         "sparse-attention"};
  const std::set<std::string> of_experts{"router-logits", "top-experts",         "router-weights",
                                         "expert-linear", "nvfp4-expert-linear", "routed-sum"};
  return (config.indexer.region > 0 || !of_indexer.contains(op)) &&
         (config.experts > 0 || !of_experts.contains(op));
}

bool comes_in(const Blueprint& blueprint, std::string_view size, bool only_quick) {
  const Sizes sizes = blueprint.sizes;
  if (size == "small") return sizes == Sizes::both || sizes == Sizes::both_quick;
  return !only_quick || sizes == Sizes::both_quick || sizes == Sizes::real_quick;
}

/// The blueprint and the size.
std::pair<const Blueprint&, std::string_view> blueprint_of(const std::string& id) {
  for (const Blueprint& blueprint : all_blueprints()) {
    for (const std::string_view size : {"small", "real", "custom"}) {
      if (id == id_of(blueprint, size) && comes_in(blueprint, size, false))
        return {blueprint, size};
    }
  }
  throw InputError("case \"{}\" is unknown, expected an id that `step5 vectors --list` prints",
                   printable(id));
}

std::vector<std::string> ops_of(const Selection& selection) {
  std::vector<std::string> ops = op_names();
  for (const std::string& op : optional_op_names()) {
    const auto names_it = [&](const std::string& pattern) {
      const std::string start = pattern.substr(0, pattern.find_first_of("/*?["));
      return !start.empty() && op.starts_with(start);
    };
    if (std::ranges::any_of(selection.patterns, names_it)) ops.push_back(op);
  }
  return ops;
}

std::vector<std::string> sizes_of(const Selection& selection) {
  if (!selection.model.empty()) return {"custom"};
  if (selection.size == "all" || selection.size == "quick") return {"small", "real"};
  if (selection.size == "small" || selection.size == "real") return {selection.size};
  throw InputError("size \"{}\" is unknown, expected quick, small, real or all",
                   printable(selection.size));
}

}  // namespace

std::vector<std::string> matching(const std::vector<std::string>& ids,
                                  const std::vector<std::string>& patterns,
                                  const std::string& where) {
  std::set<std::string> named;
  for (const std::string& pattern : patterns) {
    bool names_any = false;
    for (const std::string& id : ids) {
      if (pattern != "all" && fnmatch(pattern.c_str(), id.c_str(), FNM_LEADING_DIR) != 0) continue;
      named.insert(id);
      names_any = true;
    }
    if (names_any) continue;
    std::set<std::string> ops;
    for (const std::string& id : ids) ops.insert(printable(id.substr(0, id.find('/'))));
    throw InputError("\"{}\" names no case in {}, expected OP[/SIZE[/NAME]] where OP is all, {}",
                     printable(pattern), where, fmt::join(ops, ", "));
  }
  std::vector<std::string> kept = ids;
  if (!patterns.empty()) std::erase_if(kept, [&](const auto& id) { return !named.contains(id); });
  return kept;
}

std::vector<std::string> case_ids(const Selection& selection) {
  const bool is_custom = !selection.model.empty();
  const std::vector<std::string> sizes = sizes_of(selection);
  const Config config = config_of(sizes.front(), selection);
  std::vector<std::string> ids;
  for (const std::string& op : ops_of(selection)) {
    for (const std::string& size : sizes) {
      for (const Blueprint& blueprint : all_blueprints()) {
        if (blueprint.op == op && model_has(config, op) &&
            comes_in(blueprint, size, !is_custom && selection.size == "quick")) {
          ids.push_back(id_of(blueprint, size));
        }
      }
    }
  }
  return matching(ids, selection.patterns,
                  is_custom ? printable(selection.model) : "size " + selection.size);
}

std::string purpose_of(const std::string& id) { return blueprint_of(id).first.purpose; }

Case make_case(const std::string& id, const Selection& selection) {
  const auto [blueprint, size] = blueprint_of(id);
  if (size == "custom" && selection.model.empty()) {
    throw InputError("case {} has no shapes, expected a model in the selection", id);
  }
  const Config config = config_of(size, selection);
  if (!model_has(config, blueprint.op)) {
    throw InputError("{}: has no op {}, expected a model that has", selection.model, blueprint.op);
  }
  Draft draft({.op = blueprint.op, .id = id, .purpose = blueprint.purpose}, config, selection.seed,
              size == "small");
  blueprint.fill(draft);
  return draft.finish();
}

}  // namespace step5::vectors
