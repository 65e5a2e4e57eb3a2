// Small models and a sink that keeps everything, for the tests of every folder.
#pragma once

#include <bit>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/json.hpp"

namespace step5::testing {

/// `mini`'s config, with `patch` merged into its text_config.
inline std::string patched_mini(const Json& patch) {
  Json config = Json::parse(fixture_config("mini"));
  config["text_config"].merge_patch(patch);
  return config.dump();
}

/// Three layers, one of each kind, in which no width is a multiple of 16.
inline std::string odd_config() {
  Json config = Json::parse(patched_mini(R"({
    "num_hidden_layers": 3, "hidden_size": 150, "intermediate_size": 70, "vocab_size": 333,
    "num_attention_heads": 6, "num_sliding_attention_heads": 6, "head_dim": 36,
    "head_dim_full_attention": null, "head_dim_sliding_attention": null,
    "attention_other_setting": null, "sliding_window": 133,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "partial_rotary_factors": [1.0, 0.3333333333333333, 0.5],
    "moe_layer_list": [0, 1], "moe_layers_enum": null, "moe_intermediate_size": 131,
    "share_expert_dim": 21, "moe_num_experts": 7, "moe_top_k": 3, "num_experts_per_tok": 3,
    "sparse_config": {"proxy_dim": 40, "sparse_indexer_num_heads": 6, "topk": 17}
  })"_json));
  config["quantization_config"]["modules_to_not_convert"] = {
      "model.layers.1.moe.experts.w13_weight"};
  return config.dump();
}

/// The bits of every tap. Zeros are left out of `region_scores`, whose padding depends on the pass.
class AllTaps : public TapSink {
 public:
  bool wants(TapId /*tap*/, Index /*position*/) const override { return true; }

  void take(TapId tap, const Rows& rows) override {
    std::vector<std::uint32_t>& kept = bits[tap];
    for (const float value : rows.values()) {
      if (tap.tap != Tap::region_scores || value != 0)
        kept.push_back(std::bit_cast<std::uint32_t>(value));
    }
  }

  /// The first tap whose bits differ, or "".
  std::string first_difference(const AllTaps& other) const {
    for (const auto& [tap, values] : bits) {
      if (!other.bits.contains(tap) || other.bits.at(tap) != values) return tap.name();
    }
    return bits.size() == other.bits.size() ? "" : "the number of taps";
  }

  std::map<TapId, std::vector<std::uint32_t>> bits;
};

}  // namespace step5::testing
