#include "ref_cpu/checkpoint/model.hpp"

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/formats/nvfp4.hpp"

namespace step5 {
namespace {

/// Declares the tensors under one prefix.
class Scope {
 public:
  Scope(Model& model, std::string prefix) : model_(model), prefix_(std::move(prefix)) {}

  Scope under(const std::string& name) const { return {model_, prefix_ + name + "."}; }

  Weight tensor(const std::string& name, DType type, Shape shape) const {
    const TensorSpec spec{prefix_ + name, type, std::move(shape)};
    require(spec);
    return {model_.source.get(), spec};
  }

  Weight matrix(const std::string& name, Index outputs, Index inputs) const {
    return bf16_or_nvfp4(name + ".weight", {outputs, inputs});
  }

  Weight norm(const std::string& name, Index width) const {
    return tensor(name + ".weight", DType::f32, {width});
  }

  FeedForward<Weight> feed_forward(Index width, Index hidden) const {
    return {matrix("gate_proj", width, hidden), matrix("up_proj", width, hidden),
            matrix("down_proj", hidden, width)};
  }

  ExpertStack stack(const std::string& name, Index outputs, Index inputs) const {
    const Index experts = model_.config.experts;
    const std::string scales = name + ".weight_scale_inv";
    if (!model_.source->contains(prefix_ + scales)) {
      return {bf16_or_nvfp4(name + ".weight", {experts, outputs, inputs}), {}};
    }
    return {tensor(name + ".weight", DType::e4m3, {experts, outputs, inputs}),
            tensor(scales, DType::f32,
                   {experts, ceil_div(outputs, fp8_block), ceil_div(inputs, fp8_block)})};
  }

  /// The tower's tensors are never quantised.
  Weight plain(const std::string& name, const Shape& shape) const {
    Weight weight = tensor(name, DType::bf16, shape);
    if (shape.size() <= 2) return weight;
    weight.kernel = shape;
    weight.spec.shape = {shape[0], weight.spec.elements() / shape[0]};
    return weight;
  }

  Affine affine(const std::string& prefix, const Shape& shape) const {
    return {plain(prefix + "weight", shape), plain(prefix + "bias", {shape[0]})};
  }

 private:
  void require(const TensorSpec& spec) const {
    model_.source->require(spec);
    model_.tensors.push_back(spec);
  }

  Weight bf16_or_nvfp4(const std::string& name, const Shape& shape) const {
    const TensorSpec logical{prefix_ + name, DType::bf16, shape};
    const Nvfp4Tensors stored = nvfp4_tensors(logical);
    const WeightSource& source = *model_.source;
    const bool has_scales = model_.config.has_nvfp4 && (source.contains(stored.block_scales.name) ||
                                                        source.contains(stored.global_scales.name));
    if (!has_scales) return tensor(name, DType::bf16, shape);
    if (logical.columns() % nvfp4_block != 0) {
      throw InputError("{}: tensor {} has {} inputs, expected a multiple of {} in NVFP4",
                       model_.name, logical.name, logical.columns(), nvfp4_block);
    }
    require(stored.codes);
    require(stored.block_scales);
    require(stored.global_scales);
    return {.source = &source, .spec = logical, .nvfp4 = true};
  }

  Model& model_;
  std::string prefix_;
};

IndexerWeights bind_indexer(const Scope& attention, const Config& c) {
  const Heads& heads = c.indexer.heads;
  return {
      .q = attention.matrix("sparse_indexer_q", heads.count * heads.dim, c.hidden),
      .k = attention.matrix("sparse_indexer_k", heads.dim, c.hidden),
      .z = attention.matrix("sparse_indexer_z", heads.dim, c.hidden),
      .w = attention.tensor("sparse_indexer_w.weight", DType::f32, {heads.count, c.hidden}),
      .q_norm = attention.norm("sparse_indexer_q_norm", heads.dim),
      .k_norm = attention.norm("sparse_indexer_k_norm", heads.dim),
      .k_bias = attention.tensor("sparse_indexer_k_norm.bias", DType::f32, {heads.dim}),
      .ssmax = attention.tensor("ssmax_s", DType::f32, {c.heads.count}),
  };
}

LayerWeights bind_layer(const Scope& layer, const Config& c, const LayerConfig& kind) {
  LayerWeights w;
  const Scope attention = layer.under("self_attn");
  w.attn_norm = layer.norm("input_layernorm", c.hidden);
  w.q = attention.matrix("q_proj", c.heads.count * c.heads.dim, c.hidden);
  w.k = attention.matrix("k_proj", c.heads.groups * c.heads.dim, c.hidden);
  w.v = attention.matrix("v_proj", c.heads.groups * c.heads.dim, c.hidden);
  w.g = attention.matrix("g_proj", c.heads.count, c.hidden);
  w.o = attention.matrix("o_proj", c.hidden, c.heads.count * c.heads.dim);
  w.q_norm = attention.norm("q_norm", c.heads.dim);
  w.k_norm = attention.norm("k_norm", c.heads.dim);
  if (c.is_sparse(kind)) w.indexer = bind_indexer(attention, c);

  w.ffn_norm = layer.norm("post_attention_layernorm", c.hidden);
  if (!kind.moe) {
    w.mlp = layer.under("mlp").feed_forward(c.dense_width, c.hidden);
    return w;
  }
  const Scope moe = layer.under("moe");
  w.router = moe.tensor("gate.weight", DType::bf16, {c.experts, c.hidden});
  w.router_bias = moe.tensor("router_bias", DType::f32, {c.experts});
  w.experts = {moe.stack("gate_proj", c.expert_width, c.hidden),
               moe.stack("up_proj", c.expert_width, c.hidden),
               moe.stack("down_proj", c.hidden, c.expert_width)};
  w.shared = layer.under("share_expert").feed_forward(c.shared_width, c.hidden);
  return w;
}

StageWeights bind_stage(const Scope& stage, const Config& c, const LayerConfig& kind) {
  const Scope head = stage.under("transformer.shared_head");
  return {.embed_norm = stage.norm("enorm", c.hidden),
          .hidden_norm = stage.norm("hnorm", c.hidden),
          .input = stage.matrix("eh_proj", c.hidden, 2 * c.hidden),
          .layer = bind_layer(stage, c, kind),
          .final_norm = head.norm("norm", c.hidden),
          .head = head.matrix("output", c.vocabulary, c.hidden)};
}

BlockWeights bind_block(const Scope& block, const TowerConfig& c) {
  return {.attn_norm = block.affine("ln_1.", {c.width}),
          .qkv = block.affine("attn.in_proj_", {3 * c.width, c.width}),
          .attn_out = block.affine("attn.out_proj.", {c.width, c.width}),
          .attn_scale = block.plain("ls_1.gamma", {c.width}),
          .ffn_norm = block.affine("ln_2.", {c.width}),
          .up = block.affine("mlp.c_fc.", {c.mlp_width, c.width}),
          .down = block.affine("mlp.c_proj.", {c.width, c.mlp_width}),
          .mlp_scale = block.plain("ls_2.gamma", {c.width})};
}

TowerWeights bind_tower(const Scope& root, const TowerConfig& c) {
  const Scope tower = root.under("vision_model");
  TowerWeights w;
  w.patch_embed = tower.plain("conv1.weight", {c.width, TowerConfig::channels, c.patch, c.patch});
  w.positions = tower.plain("positional_embedding", {c.overview_grid * c.overview_grid, c.width});
  w.pre_norm = tower.affine("ln_pre.", {c.width});
  for (Index block = 0; block < c.blocks; ++block)
    w.blocks.push_back(bind_block(tower.under(fmt::format("transformer.resblocks.{}", block)), c));
  w.down1 = tower.affine("vit_downsampler1.", {2 * c.width, c.width, 3, 3});
  w.down2 = tower.affine("vit_downsampler2.", {4 * c.width, 2 * c.width, 3, 3});
  w.projector = root.plain("vit_large_projector.weight", {c.outputs, 4 * c.width});
  return w;
}

}  // namespace

Model::Model(std::string model_name, Config model_config,
             std::shared_ptr<const WeightSource> weights)
    : name(std::move(model_name)), config(std::move(model_config)), source(std::move(weights)) {
  const Scope root(*this, "");
  if (config.is_tower()) {
    tower = bind_tower(root, config.parts.tower);
    layers.resize(config.layers.size());
    return;
  }
  embedding =
      root.tensor("model.embed_tokens.weight", DType::bf16, {config.vocabulary, config.hidden});
  for (const LayerConfig& kind : config.layers) {
    const Scope layer = root.under("model.layers." + std::to_string(layers.size()));
    layers.push_back(bind_layer(layer, config, kind));
  }
  final_norm = root.norm("model.norm", config.hidden);
  lm_head = root.matrix("lm_head", config.vocabulary, config.hidden);
  if (config.logits > 0) lm_head.spec.shape[0] = config.logits;
  for (Index stage = 0; stage < config.stages; ++stage) {
    const Scope scope = root.under(fmt::format("model.layers.{}", std::ssize(layers) + stage));
    stages.push_back(bind_stage(scope, config, config.parts.stages[stage]));
    stages.back().head.spec.shape[0] = lm_head.spec.shape[0];
  }
}

}  // namespace step5
