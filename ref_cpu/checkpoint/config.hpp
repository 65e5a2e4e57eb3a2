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

  bool operator==(const Config&) const = default;

  bool is_sparse(const LayerConfig& layer) const {
    return layer.full_attention && indexer.region > 0;
  }
  /// For a layer that is not sparse.
  Index window_of(const LayerConfig& layer) const {
    return layer.full_attention ? max_positions : window;
  }
};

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
