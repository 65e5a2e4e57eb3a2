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

}  // namespace

Model::Model(std::string model_name, Config model_config,
             std::shared_ptr<const WeightSource> weights)
    : name(std::move(model_name)), config(std::move(model_config)), source(std::move(weights)) {
  const Scope root(*this, "");
  embedding =
      root.tensor("model.embed_tokens.weight", DType::bf16, {config.vocabulary, config.hidden});
  for (const LayerConfig& kind : config.layers) {
    const Scope layer = root.under("model.layers." + std::to_string(layers.size()));
    layers.push_back(bind_layer(layer, config, kind));
  }
  final_norm = root.norm("model.norm", config.hidden);
  lm_head = root.matrix("lm_head", config.vocabulary, config.hidden);
  if (config.logits > 0) lm_head.spec.shape[0] = config.logits;
}

}  // namespace step5
