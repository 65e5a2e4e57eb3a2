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

struct Model {
  /// Requires every tensor that the config implies, and reads none of them.
  Model(std::string model_name, Config model_config, std::shared_ptr<const WeightSource> weights);

  std::string name;
  Config config;
  std::shared_ptr<const WeightSource> source;

  Weight embedding, final_norm, lm_head;
  std::vector<LayerWeights> layers;
  std::vector<TensorSpec> tensors;  ///< all of the above as stored, in the model's order
};

}  // namespace step5
