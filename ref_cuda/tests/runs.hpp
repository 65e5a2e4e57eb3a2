// What the tests of whole runs share.
#pragma once

#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/tests/support.hpp"

namespace step5::testing {

using Passes = std::vector<Index>;

/// No width is a multiple of 8. Layer 0 has FP8 experts and layer 1 BF16 experts.
inline constexpr std::string_view ragged_config = R"({
  "hidden_size": 139, "intermediate_size": 75, "vocab_size": 301, "num_hidden_layers": 3,
  "max_position_embeddings": 1000, "rms_norm_eps": 1e-5, "sliding_window": 11,
  "num_attention_heads": 6, "num_attention_groups": 2, "head_dim": 20, "rope_theta": 10000,
  "layer_types": ["sliding_attention", "full_attention", "full_attention"],
  "partial_rotary_factors": [1.0, 0.3, 0.0], "swiglu_limits": 2.0, "swiglu_limits_shared": 1.5,
  "moe_layer_list": [0, 1], "moe_num_experts": 7, "moe_top_k": 3, "moe_intermediate_size": 133,
  "share_expert_dim": 19, "moe_router_scaling_factor": 3.0,
  "sparse_config": {"proxy_dim": 22, "sparse_indexer_num_heads": 6, "sparse_indexer_rope_dim": 6,
                    "region_block_size": 2, "topk": 5},
  "quantization_config": {"modules_to_not_convert": ["model.layers.1.moe.experts.w13_weight"]}
})";

/// Keeps all that it is given, in order: every tap of every `stride`-th position, and of `logits`
/// only a few.
class Recorder : public TapSink {
 public:
  explicit Recorder(Index stride = 1) : stride_(stride) {}

  bool wants(TapId tap, Index position) const override {
    return position % (tap.tap == Tap::logits ? 37 * stride_ : stride_) == 0;
  }
  void take(TapId tap, const Rows& rows) override { taken_.emplace_back(tap, rows); }

  /// Empty when both were given the same.
  std::string difference_from(const Recorder& expected, Nans nans = Nans::fail) const {
    if (taken_.empty() || taken_.size() != expected.taken_.size()) {
      return fmt::format("{} taps, expected {}", taken_.size(), expected.taken_.size());
    }
    for (std::size_t i = 0; i < taken_.size(); ++i) {
      const auto& [tap, rows] = expected.taken_[i];
      if (taken_[i].first != tap) return taken_[i].first.name() + ", expected " + tap.name();
      const std::string found = difference(taken_[i].second, rows, nans);
      if (!found.empty()) return tap.name() + ": " + found;
    }
    return "";
  }

 private:
  Index stride_;
  std::vector<std::pair<TapId, Rows>> taken_;
};

inline bool same_logits(const std::vector<float>& a, const std::vector<float>& b) {
  return std::ranges::all_of(a, is_finite) && std::ranges::equal(a, b, {}, bits_of, bits_of);
}

inline std::vector<Token> tokens_for(const Model& model, const Passes& passes) {
  return random_tokens(model.config, default_seed, std::reduce(passes.begin(), passes.end()));
}

}  // namespace step5::testing
