#include "ref_cpu/checkpoint/parts.hpp"

#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

/// A port's own weights over a bare config may leave out any tensor.
void require_part(const Model& model, std::string_view part, const std::string& tensor) {
  const Overlay* overlay = overlay_of(model);
  if (model.source->contains(tensor) || (overlay != nullptr && overlay->base() == nullptr)) return;
  throw InputError("{}: has no {}, since tensor {} is missing", model.name, part, tensor);
}

}  // namespace

Model rebound(const Model& model, const Config& config) {
  const Overlay* overlay = overlay_of(model);
  if (overlay == nullptr) return {model.name, config, model.source};
  if (overlay->base() != nullptr)
    return with_overlay(rebound(*overlay->base(), config), overlay->path());
  return {model.name, config, std::make_shared<Overlay>(overlay->path(), config, std::nullopt)};
}

Model with_stages(const Model& model) {
  const Config config = with_stages(model.config);
  require_part(model, "prediction stages",
               fmt::format("model.layers.{}.enorm.weight", config.layers.size()));
  return rebound(model, config);
}

Model tower_of(const Model& model, Index pixels, std::string_view tile_origin) {
  const Config config = tower_config(model.config, pixels, tile_origin);
  require_part(model, "vision tower", "vision_model.conv1.weight");
  return rebound(model, config);
}

PartTensors tensors_of_parts(const Model& model) {
  const OtherParts& parts = model.config.parts;
  PartTensors tensors;
  if (!parts.stages.empty()) {
    const Model whole(model.name, with_stages(model.config), model.source);
    for (const TensorSpec& spec : std::span(whole.tensors).subspan(model.tensors.size())) {
      if (spec.name.ends_with(".enorm.weight")) tensors.stages.emplace_back();
      tensors.stages.back().push_back(spec);
    }
  }
  if (parts.tower.blocks > 0) {
    const Config tower = tower_config(model.config, parts.tower.crop_grid * parts.tower.patch, "");
    tensors.tower = Model(model.name, tower, model.source).tensors;
  }
  return tensors;
}

}  // namespace step5
