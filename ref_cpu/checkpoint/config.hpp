#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ref_cpu/base/index.hpp"

namespace step5 {

/// Rotary position embedding over the first `span` dimensions of a head.
struct Rope {
  Index span = 0;
  float theta = 0;

  bool operator==(const Rope&) const = default;
};

/// Query head h reads KV group h / per_group().
struct Heads {
  Index count = 0;
  Index groups = 0;
  Index dim = 0;

  STEP5_HOST_DEVICE Index per_group() const { return count / groups; }
  bool operator==(const Heads&) const = default;
};

/// The DSA indexer. All zero in a model without full-attention layers, or whose config disables it.
struct IndexerConfig {
  Heads heads;
  Index rope_span = 0;
  Index region = 0;  ///< tokens in a region
  Index topk = 0;    ///< past regions that each group keeps

  bool operator==(const IndexerConfig&) const = default;
};

struct LayerConfig {
  bool full_attention = false;  ///< over the whole context; otherwise over a window
  bool moe = false;
  Rope rope;
  float swiglu_limit = 0;
  float shared_limit = 0;  ///< the same for the shared expert

  bool operator==(const LayerConfig&) const = default;
};

/// The vision tower's own sizes. A tile is a square of `grid` × `grid` patches.
struct TowerConfig {
  Index width = 0;
  Index blocks = 0;
  Index heads = 0;
  Index mlp_width = 0;
  Index patch = 0;  ///< pixels along a patch's side
  Index overview_grid = 0;
  Index crop_grid = 0;
  Index outputs = 0;  ///< the text model's hidden size
  float eps = 0;
  float theta = 0;

  static constexpr Index channels = 3;
  /// Two convolutions halve each side of the grid.
  static constexpr Index shrinking = 4;

  Index patch_values() const { return channels * patch * patch; }
  bool operator==(const TowerConfig&) const = default;
};

/// What config.json says of the parts beside the text model. A flaw in one of them does not stop
/// the text model, so it is kept until that part is asked for.
struct OtherParts {
  std::vector<LayerConfig> stages;  ///< of multi-token prediction
  std::string no_stages;            ///< why there are none
  TowerConfig tower;
  std::string no_tower;        ///< why there is none
  Index image_token = 128001;  ///< the placeholder that an image row replaces

  bool operator==(const OtherParts&) const = default;
};

/// Prediction stage K has the layer number `first_stage_layer + K`, whatever the model.
constexpr Index first_stage_layer = Index{1} << 33;

/// The settings of config.json that affect the output.
struct Config {
  Index hidden = 0;
  Index vocabulary = 0;
  Index max_positions = 0;
  float eps = 0;

  Heads heads;
  Index window = 0;
  IndexerConfig indexer;

  Index dense_width = 0;
  Index expert_width = 0;
  Index shared_width = 0;
  Index experts = 0;
  Index slots = 0;  ///< experts for each token
  float routed_scale = 0;

  std::vector<LayerConfig> layers;

  /// From `quantization_config`. It shapes synthetic checkpoints only: in a stored one, a stack is
  /// FP8 when its scales exist.
  bool quantized = false;
  std::set<std::string> unconverted_modules;

  /// What ModelOpt's settings claim. Here too the scales decide, for each matrix and stack.
  bool declares_nvfp4 = false;
  std::set<std::string> ignored_modules;  ///< globs
  /// Whether any NVFP4 scales exist. Set by whoever opens the weights.
  bool has_nvfp4 = false;
  /// The first so many logits are computed, as a port's profile may say. Zero for all.
  Index logits = 0;

  OtherParts parts;
  /// The prediction stages that run after the text model: none, except after with_stages().
  Index stages = 0;
  /// The side of a tile, in patches, after tower_config(); otherwise 0.
  Index grid = 0;

  bool operator==(const Config&) const = default;

  bool is_tower() const { return grid > 0; }
  /// Of the text model, or of a prediction stage.
  const LayerConfig& layer(Index number) const {
    return number < first_stage_layer ? layers.at(number)
                                      : parts.stages.at(number - first_stage_layer);
  }
  bool is_sparse(const LayerConfig& layer) const {
    return layer.full_attention && indexer.region > 0;
  }
  /// For a layer that is not sparse.
  Index window_of(const LayerConfig& layer) const {
    return layer.full_attention ? max_positions : window;
  }
};

/// The text model followed by its prediction stages. An InputError if it has none.
Config with_stages(Config config);

/// The vision tower as a model of its own, for a tile with this many pixels along its side. Its
/// layers are the blocks, and its positions the patches. An InputError if there is no tower, or if
/// it takes no such tile.
Config tower_config(const Config& text, Index pixels, std::string_view tile_origin);

/// Where the config asks for another function than the release's.
std::vector<std::string> warnings_about(const Config& config);

/// Whether `quantization_config` makes FP8 of the experts that a tensor of this name belongs to.
bool declares_fp8(const Config& config, const std::string& tensor);

/// Parses config.json. Refuses a config that contradicts itself or asks for another architecture,
/// with an InputError that starts with `origin`.
Config parse_config(std::string_view source, const std::string& origin);

/// Adds the settings of ModelOpt's hf_quant_config.json, and refuses any but plain NVFP4.
void parse_quant_config(std::string_view source, const std::string& origin, Config& config);

}  // namespace step5
