// A config bound to its weights: which tensors exist, under what name and with what shape.
#pragma once

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cpu/checkpoint/weight.hpp"

namespace step5 {

template <class Projection>
struct FeedForward {
  Projection gate, up, down;
};

struct IndexerWeights {
  Weight q, k, z, w;
  Weight q_norm, k_norm, k_bias;
  Weight ssmax;  ///< stored and never used
};

struct LayerWeights {
  Weight attn_norm, q, k, v, g, o, q_norm, k_norm;
  IndexerWeights indexer;  ///< full-attention layers
  Weight ffn_norm;
  FeedForward<Weight> mlp;  ///< dense layers; the rest belong to MoE layers
  Weight router, router_bias;
  FeedForward<ExpertStack> experts;
  FeedForward<Weight> shared;
};

/// One stage of multi-token prediction.
struct StageWeights {
  Weight embed_norm, hidden_norm, input;
  LayerWeights layer;
  Weight final_norm, head;
};

/// A matrix or a LayerNorm's weight, and its bias.
struct Affine {
  Weight weight, bias;
};

struct BlockWeights {
  Affine attn_norm, qkv, attn_out;
  Weight attn_scale;
  Affine ffn_norm, up, down;
  Weight mlp_scale;
};

struct TowerWeights {
  Weight patch_embed, positions;
  Affine pre_norm;
  std::vector<BlockWeights> blocks;
  Affine down1, down2;
  Weight projector;
};

struct Model {
  /// Requires every tensor that the config implies, and reads none of them.
  Model(std::string model_name, Config model_config, std::shared_ptr<const WeightSource> weights);

  std::string name;
  Config config;
  std::shared_ptr<const WeightSource> source;

  Weight embedding, final_norm, lm_head;
  std::vector<LayerWeights> layers;
  std::vector<TensorSpec> tensors;  ///< all of the above as stored, in the model's order

  std::vector<StageWeights> stages;  ///< Config::stages of them
  /// If Config::is_tower(). The text model's weights are then all empty.
  TowerWeights tower;

  /// Of the text model, or of a prediction stage.
  const LayerWeights& layer(Index number) const {
    return number < first_stage_layer ? layers.at(number)
                                      : stages.at(number - first_stage_layer).layer;
  }
};

}  // namespace step5
