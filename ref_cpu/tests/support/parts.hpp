// Small models with prediction stages or a vision tower, and inputs for them.
#pragma once

#include "fixtures/custom_config.hpp"
#include "ref_cpu/checkpoint/parts.hpp"
#include "ref_cpu/tests/support/tiny.hpp"

namespace step5::testing {

/// odd_config() with three stages. Among few tokens a stage's draft is often right by chance.
inline Model odd_stages(Seed seed, Index vocabulary = 333) {
  const std::vector<std::string> settings{"vocab_size=" + std::to_string(vocabulary),
                                          "sliding_window=11"};
  Json config = Json::parse(customize_config(fixture_config("mini-mtp"), settings, "a test").text);
  Json& text = config["text_config"];
  text.merge_patch(R"({"hidden_size": 150, "intermediate_size": 70, "moe_intermediate_size": 40,
                       "share_expert_dim": 21, "moe_num_experts": 9})"_json);
  config.erase("quantization_config");
  return with_stages(synthetic_model("odd stages", config.dump(), seed));
}

/// A tower whose widths fill no block. Its crops have 4 × 4 patches, and its overview 12 × 12.
inline Model odd_tower(Seed seed, Index grid) {
  Json config = Json::parse(fixture_config("mini-vision"));
  config.merge_patch(R"({"patch_token_len": 1, "vision_config":
      {"width": 60, "heads": 3, "layers": 2, "patch_size": 3, "image_size": 36}})"_json);
  return tower_of(synthetic_model("odd tower", config.dump(), seed), 3 * grid);
}

inline Rows drawn_rows(Seed seed, Positions positions, Index width) {
  Rows rows(std::move(positions), width);
  std::ranges::copy(random_image_values(seed, rows.size() * width), rows.values().begin());
  return rows;
}

inline Rows drawn_patches(const Model& tower) {
  return drawn_rows(1, position_range(0, tower.config.max_positions),
                    tower.config.parts.tower.patch_values());
}

}  // namespace step5::testing
