#include "golden/converter/recipe.hpp"

#include <algorithm>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/formats/nvfp4.hpp"

namespace step5::converter {
namespace {

/// StepFun keeps the experts of this layer and later ones in BF16.
constexpr Index first_kept_layer = 88;

Projection projection_of(const Weight& matrix) { return {matrix, {}}; }
Projection projection_of(const ExpertStack& stack) { return {stack.values, stack.scales}; }

template <class Part>
void add_feed_forward(const FeedForward<Part>& parts, std::vector<Target>& targets) {
  targets.push_back({projection_of(parts.gate), projection_of(parts.up)});
  targets.push_back({projection_of(parts.up), projection_of(parts.gate)});
  targets.push_back({projection_of(parts.down), {}});
}

bool has_fp8(const LayerWeights& w) {
  return w.experts.gate.is_fp8() || w.experts.up.is_fp8() || w.experts.down.is_fp8();
}

}  // namespace

std::string_view name_of(Recipe recipe) { return recipe == Recipe::all ? "all" : "experts"; }

Recipe recipe_named(std::string_view name) {
  for (const Recipe recipe : {Recipe::experts, Recipe::all}) {
    if (name_of(recipe) == name) return recipe;
  }
  throw InputError("recipe \"{}\" is unknown, expected experts or all", printable(name));
}

std::vector<TensorSpec> Target::sources() const {
  std::vector<TensorSpec> specs;
  for (const Weight* weight :
       {&own.values, &own.fp8_scales, &partner.values, &partner.fp8_scales}) {
    if (*weight) specs.push_back(weight->spec);
  }
  return specs;
}

std::vector<TensorSpec> Target::results() const {
  const auto [codes, block_scales, global_scales] = nvfp4_tensors(own.values.spec);
  const std::string module = own.name().substr(0, own.name().rfind('.'));
  return {codes,
          block_scales,
          global_scales,
          {module + ".input_scale", DType::f32, global_scales.shape}};
}

std::vector<Target> targets_of(const Model& model, Recipe recipe) {
  if (model.config.has_nvfp4) {
    throw InputError("{}: already has NVFP4 weights, expected FP8 or BF16", model.name);
  }
  const bool from_fp8 = std::ranges::any_of(model.layers, has_fp8);
  std::vector<Target> targets;
  for (Index layer = 0; layer < std::ssize(model.layers); ++layer) {
    const LayerWeights& w = model.layers[layer];
    const bool moe = model.config.layers[layer].moe;
    const bool is_kept = from_fp8 ? !has_fp8(w) : layer >= first_kept_layer;
    if (moe && (recipe == Recipe::all || !is_kept)) add_feed_forward(w.experts, targets);
    if (recipe != Recipe::all) continue;
    for (const Weight& matrix : {w.q, w.k, w.v, w.o}) targets.push_back({projection_of(matrix)});
    add_feed_forward(moe ? w.shared : w.mlp, targets);
  }

  if (targets.empty()) {
    throw InputError("{}: has no routed experts to quantise, expected some, or the recipe all",
                     model.name);
  }
  for (const Target& target : targets) {
    const Index inputs = target.own.values.spec.columns();
    if (inputs % nvfp4_block == 0) continue;
    throw InputError("{}: tensor {} has {} inputs, expected a multiple of {} for NVFP4", model.name,
                     target.own.name(), inputs, nvfp4_block);
  }
  return targets;
}

std::set<std::string> ignore_globs(const std::set<std::string>& kept,
                                   const std::set<std::string>& quantized) {
  const auto is_free = [&](const std::string& prefix) {
    const auto next = quantized.lower_bound(prefix);
    return next == quantized.end() || !next->starts_with(prefix);
  };
  std::set<std::string> globs;
  for (const std::string& module : kept) {
    std::size_t dot = module.find('.');
    while (dot != module.npos && !is_free(module.substr(0, dot + 1))) {
      dot = module.find('.', dot + 1);
    }
    globs.insert(dot == module.npos ? module : module.substr(0, dot + 1) + "*");
  }
  return globs;
}

}  // namespace step5::converter
