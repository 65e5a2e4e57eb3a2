// A Model is the text model unless it is bound again here, to another part of the same checkpoint.
#pragma once

#include "ref_cpu/checkpoint/model.hpp"

namespace step5 {

/// The same weights, a port's own included, under another config.
Model rebound(const Model& model, const Config& config);

// Each of these is an InputError if the config or the checkpoint lacks the part.

/// The text model followed by its prediction stages.
Model with_stages(const Model& model);
/// The vision tower, for tiles with this many pixels along their side.
Model tower_of(const Model& model, Index pixels, std::string_view tile_origin = "the tile");

/// The tensors of the parts that the config describes. Each list is empty without its part.
struct PartTensors {
  std::vector<std::vector<TensorSpec>> stages;
  std::vector<TensorSpec> tower;
};

PartTensors tensors_of_parts(const Model& model);

}  // namespace step5
