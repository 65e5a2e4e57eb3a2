#include "ref_cpu/checkpoint/config.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <initializer_list>
#include <sstream>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/json_size.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/formats/nvfp4.hpp"

namespace step5 {
namespace {

float positive(const JsonField& field) {
  const auto value = static_cast<float>(field.number());
  if (value <= 0 || !std::isfinite(value)) field.fail("a positive number");
  return value;
}

/// A key that only restates another, or names a feature, must agree when it is present.
void expect(const JsonField& parent, const std::string& key, const Json& value,
            std::string_view reason = "the only setting implemented") {
  if (parent.has(key) && parent[key].value() != value) {
    parent[key].fail(fmt::format("{} ({})", value.dump(), reason));
  }
}

void check_model_type(const JsonField& parent) {
  if (!parent.has("model_type")) return;
  const std::set<std::string> known{"step5", "step5_text", "step5_vl", "step4", "step3p5v"};
  if (known.contains(parent["model_type"].string())) return;
  parent["model_type"].fail("step5, step5_text, step5_vl, step4 or step3p5v");
}

void check_architecture(const JsonField& text) {
  for (const char* feature : {"fp32_residual_connection", "use_head_wise_attn_gate",
                              "use_moe_router_bias", "need_fp32_gate", "norm_expert_weight",
                              "zero_centered", "use_qk_norm", "use_sliding_window"}) {
    expect(text, feature, true);
  }
  for (const char* feature :
       {"tie_word_embeddings", "attention_bias", "mlp_bias", "sink", "use_mfa"})
    expect(text, feature, false);
  for (const char* cap : {"attn_logit_softcapping", "final_logit_softcapping"})
    expect(text, cap, nullptr);
  expect(text, "hidden_act", "silu");
  expect(text, "att_impl_type", "GQA");
  expect(text, "moe_router_activation", "sigmoid");
}

/// A setting given once for each layer, or once for all.
JsonField for_layer(const JsonField& field, Index layer, Index layers) {
  if (!field.value().is_array()) return field;
  if (field.list_size() < layers) {
    field.fail(fmt::format("an entry for each of the {} layers (num_hidden_layers)", layers));
  }
  return field[layer];
}

Heads parse_heads(const JsonField& text) {
  const Heads heads{text["num_attention_heads"].integer(1, limits::parts),
                    text["num_attention_groups"].integer(1, limits::parts),
                    text["head_dim"].integer(1, limits::parts)};
  if (heads.count % heads.groups != 0) {
    text["num_attention_groups"].fail(
        fmt::format("a divisor of num_attention_heads ({})", heads.count));
  }
  for (const char* key : {"num_sliding_attention_heads", "swa_num_attention_heads"})
    expect(text, key, heads.count, "num_attention_heads");
  expect(text, "num_key_value_heads", heads.groups, "num_attention_groups");
  for (const std::string kind : {"_full_attention", "_sliding_attention"}) {
    expect(text, "head_dim" + kind, heads.dim, "head_dim");
    expect(text, "num_attention_groups" + kind, heads.groups, "num_attention_groups");
  }
  if (text.has("attention_other_setting")) {
    const JsonField other = text["attention_other_setting"];
    expect(other, "num_attention_heads", heads.count, "as for the other layers");
    expect(other, "num_attention_groups", heads.groups, "as for the other layers");
    expect(other, "head_dim", heads.dim, "as for the other layers");
    expect(other, "true_head_dim", heads.dim, "head_dim");
  }
  return heads;
}

IndexerConfig parse_indexer(const JsonField& sparse, Index groups) {
  if (sparse.has("enabled") && !sparse["enabled"].boolean()) return {};
  expect(sparse, "sparse_indexer_use_rope", true);
  expect(sparse, "sparse_indexer_num_k_heads", 1);
  expect(sparse, "sparse_indexer_q_norm_type", "rmsnorm");
  expect(sparse, "sparse_indexer_k_norm_type", "layernorm");
  expect(sparse, "sparse_indexer_csa_z_norm_type", "none");
  expect(sparse, "compression_method", "csa_block_compress");
  expect(sparse, "apply_to_layer_types", Json::array({"full_attention"}));
  expect(sparse, "num_provider_groups", groups, "num_attention_groups");

  IndexerConfig indexer;
  const JsonField heads = sparse["sparse_indexer_num_heads"];
  indexer.heads = {heads.integer(1, limits::parts), groups,
                   sparse["proxy_dim"].integer(1, limits::parts)};
  if (indexer.heads.count % groups != 0) {
    heads.fail(fmt::format("a multiple of num_attention_groups ({})", groups));
  }
  const JsonField span = sparse["sparse_indexer_rope_dim"];
  indexer.rope_span = span.integer(0, indexer.heads.dim);
  if (indexer.rope_span % 2 != 0) span.fail("an even number");
  const JsonField region = sparse["region_block_size"];
  indexer.region = region.integer(1, 64);
  if (64 % indexer.region != 0) region.fail("a power of two");
  indexer.topk = sparse["topk"].integer(1, limits::width);
  return indexer;
}

std::set<Index> parse_layer_enum(const JsonField& field, Index layers) {
  std::set<Index> result;
  std::istringstream items(field.string());
  for (std::string item; std::getline(items >> std::ws, item, ',');) {
    item.erase(item.find_last_not_of(' ') + 1);
    Index layer = -1;
    const char* end = item.data() + item.size();
    if (std::from_chars(item.data(), end, layer).ptr != end || layer < 0 || layer >= layers) {
      field.fail(fmt::format("comma-separated layers from 0 to {}", layers - 1));
    }
    result.insert(layer);
  }
  return result;
}

std::set<Index> parse_moe_layers(const JsonField& text, Index layers) {
  if (!text.has("moe_layer_list")) {
    const bool dense_only = text.has("use_moe") && text["use_moe"].value() == false;
    if (dense_only && !text.has("moe_layers_enum")) return {};
    return parse_layer_enum(text["moe_layers_enum"], layers);
  }
  std::set<Index> result;
  const JsonField list = text["moe_layer_list"];
  for (Index i = 0; i < list.list_size(); ++i) result.insert(list[i].integer(0, layers - 1));
  if (text.has("moe_layers_enum") && parse_layer_enum(text["moe_layers_enum"], layers) != result) {
    text["moe_layers_enum"].fail("the same layers as moe_layer_list");
  }
  return result;
}

void parse_moe(const JsonField& text, Config& config) {
  expect(text, "use_moe", true, "some layers are listed as MoE");
  config.expert_width = text["moe_intermediate_size"].integer(1, limits::width);
  config.shared_width = text["share_expert_dim"].integer(1, limits::width);
  config.experts = text["moe_num_experts"].integer(1, limits::parts);
  config.slots = text["moe_top_k"].integer(1, config.experts);
  expect(text, "num_experts_per_tok", config.slots, "moe_top_k");

  expect(text, "share_expert_dims", config.shared_width, "share_expert_dim");
  config.routed_scale = positive(text["moe_router_scaling_factor"]);
}

/// RoPE's settings as transformers writes them: once, or for each type of layer. They may restate
/// the layer's, and may name a scaling that its factor of 1 turns off.
void check_rope_settings(const JsonField& settings, const JsonField& text, Index index,
                         Index layers) {
  const auto setting = [&](const JsonField& parent, const char* key) {
    return for_layer(parent[key], index, layers);
  };
  const std::string layer_type = setting(text, "layer_types").string();
  const JsonField rope = settings.has(layer_type) ? settings[layer_type] : settings;
  for (const char* key : {"rope_type", "type"}) {
    if (!rope.has(key) || rope[key].string() == "default") continue;
    if (!std::set<std::string>{"llama3", "linear", "yarn"}.contains(rope[key].string()) ||
        !rope.has("factor"))
      rope[key].fail("default, or llama3, linear or yarn with a factor of 1");
  }
  for (const char* key : {"factor", "attention_factor", "attn_factor"}) expect(rope, key, 1.0);
  for (const auto& [key, own] : {std::pair("rope_theta", "rope_theta"),
                                 {"partial_rotary_factor", "partial_rotary_factors"}}) {
    const double value = setting(text, own).number();
    if (rope.has(key) && std::abs(setting(rope, key).number() - value) > 1e-6 * value)
      setting(rope, key).fail(fmt::format("{}, as {} has for layer {}", value, own, index));
  }
}

LayerConfig parse_layer(const JsonField& text, Index index, Index layers, Index head_dim) {
  const auto setting = [&](const char* key) { return for_layer(text[key], index, layers); };
  LayerConfig layer;

  const JsonField type = setting("layer_types");
  layer.full_attention = type.string() == "full_attention";
  if (!layer.full_attention && type.string() != "sliding_attention") {
    type.fail("full_attention or sliding_attention");
  }
  const JsonField factor = setting("partial_rotary_factors");
  const double span = std::round(static_cast<double>(head_dim) * factor.number());
  if (span < 0 || span > static_cast<double>(head_dim) || std::fmod(span, 2) != 0) {
    factor.fail(fmt::format("a share of head_dim ({}) that is an even number", head_dim));
  }
  layer.rope = {static_cast<Index>(span), positive(setting("rope_theta"))};
  if (layer.rope.theta < 1) setting("rope_theta").fail("at least 1");
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (text.has(key)) check_rope_settings(text[key], text, index, layers);
  }
  if (text.has("use_rope_layers") && !text["use_rope_layers"].value().empty()) {
    const JsonField rotates = setting("use_rope_layers");
    if (rotates.value() != true && rotates.value() != 1)
      rotates.fail("true (the only setting implemented)");
  }

  layer.swiglu_limit = positive(setting("swiglu_limits"));
  layer.shared_limit = positive(setting("swiglu_limits_shared"));
  return layer;
}

std::vector<LayerConfig> parse_stages(const JsonField& text, const Config& config) {
  const Index first = std::ssize(config.layers);
  const Index count = text["num_nextn_predict_layers"].integer(1, limits::parts);
  if (const Json& types = text["layer_types"].value();
      types.is_array() && std::ssize(types) < first + count)
    text["layer_types"].fail("an entry for each stage too (num_nextn_predict_layers)");
  std::vector<LayerConfig> stages;
  for (Index index = first; index < first + count; ++index) {
    stages.push_back(parse_layer(text, index, first + count, config.heads.dim));
    if (!stages.back().full_attention) continue;
    for_layer(text["layer_types"], index, first + count).fail("sliding_attention");
  }
  return stages;
}

/// The release's config leaves out the MLP's width, eps and theta. These are the ports' defaults.
TowerConfig parse_tower(const JsonField& top, Index hidden) {
  const JsonField vision = top["vision_config"];
  for (const char* feature : {"use_cls_token", "use_ln_post"}) expect(vision, feature, false);
  for (const char* feature : {"use_ln_pre", "use_abs_posemb", "use_rope2d"})
    expect(vision, feature, true);
  expect(vision, "pool_type", "none");
  expect(vision, "hidden_act", "quick_gelu");
  expect(vision, "num_channels", TowerConfig::channels);
  expect(top, "projector_bias", false);
  expect(top, "understand_projector_stride", 2);
  const auto number_or = [&](const char* key, float usual) {
    return vision.has(key) ? positive(vision[key]) : usual;
  };

  TowerConfig tower{.width = vision["width"].integer(1, limits::parts * 4),
                    .blocks = vision["layers"].integer(1, limits::parts),
                    .heads = vision["heads"].integer(1, limits::parts),
                    .patch = vision["patch_size"].integer(1, 64),
                    .outputs = hidden,
                    .eps = number_or("layer_norm_eps", 1e-5F),
                    .theta = number_or("rope_theta", 1e4F)};
  if (tower.width % (4 * tower.heads) != 0)
    vision["heads"].fail("heads whose width is a multiple of 4");
  const double ratio = vision.has("mlp_ratio") ? vision["mlp_ratio"].number() : 8960.0 / 1536;
  if (!(ratio >= 1 && ratio <= 16)) vision["mlp_ratio"].fail("1 to 16");
  tower.mlp_width = static_cast<Index>(static_cast<double>(tower.width) * ratio);

  constexpr Index widest_grid = 256;
  const Index step = tower.patch * TowerConfig::shrinking;
  const Index pixels = vision["image_size"].integer(step, tower.patch * widest_grid);
  if (pixels % step != 0) vision["image_size"].fail(fmt::format("a multiple of {}", step));
  tower.overview_grid = pixels / tower.patch;
  expect(top, "image_token_len", (pixels / step) * (pixels / step), "from image_size");
  const Index rows =
      top.has("patch_token_len") ? top["patch_token_len"].integer(1, widest_grid * 16) : 81;
  const Index side = std::lround(std::sqrt(rows));
  if (side * side != rows) top["patch_token_len"].fail("a square number");
  tower.crop_grid = side * TowerConfig::shrinking;
  return tower;
}

OtherParts parse_other_parts(const JsonField& top, const JsonField& text, const Config& config) {
  OtherParts parts;
  if (top.has("image_token_id") && top["image_token_id"].value().is_number_unsigned())
    parts.image_token = top["image_token_id"].value();
  try {
    parts.stages = parse_stages(text, config);
  } catch (const InputError& error) {
    parts.no_stages = error.what();
  }
  try {
    parts.tower = parse_tower(top, config.hidden);
  } catch (const InputError& error) {
    parts.no_tower = error.what();
  }
  return parts;
}

void parse_modelopt(const JsonField& settings, const std::string& ignore_key, Config& config) {
  const JsonField algorithm = settings["quant_algo"];
  if (algorithm.string() != "NVFP4" && algorithm.string() != "W4A16_NVFP4") {
    algorithm.fail("NVFP4 or W4A16_NVFP4");
  }
  expect(settings, "group_size", nvfp4_block);
  config.declares_nvfp4 = true;
  if (!settings.has(ignore_key)) return;
  const JsonField globs = settings[ignore_key];
  for (Index i = 0; i < globs.list_size(); ++i) config.ignored_modules.insert(globs[i].string());
}

void parse_quantization(const JsonField& quantization, Config& config) {
  if (quantization.has("quant_method")) {
    const JsonField method = quantization["quant_method"];
    if (method.value() == "modelopt") return parse_modelopt(quantization, "ignore", config);
    if (method.value() != "fp8") method.fail(R"("fp8" or "modelopt")");
  }
  expect(quantization, "fmt", "e4m3");
  expect(quantization, "activation_scheme", "dynamic");
  expect(quantization, "weight_block_size", Json::array({fp8_block, fp8_block}));
  config.quantized = true;
  if (!quantization.has("modules_to_not_convert")) return;
  const JsonField modules = quantization["modules_to_not_convert"];
  for (Index i = 0; i < modules.list_size(); ++i) {
    config.unconverted_modules.insert(modules[i].string());
  }
}

/// Sizes that are each within their limit may still multiply to terabytes.
void check_products(const Config& c, const std::string& origin) {
  const auto check = [&](std::string_view factors, Index product, Index most) {
    if (product <= most) return;
    throw InputError("{}: {} is {}, expected at most {}", origin, factors, product, most);
  };
  const Index widest =
      std::max({c.vocabulary, c.dense_width, c.expert_width, c.shared_width,
                c.heads.count * c.heads.dim, c.indexer.heads.count * c.indexer.heads.dim});
  check("hidden_size times the widest projection", c.hidden * widest, limits::matrix_elements);
  check("moe_top_k times an expert's width", c.slots * std::max(c.hidden, c.expert_width),
        limits::count);
  check("num_attention_groups times topk", c.heads.groups * c.indexer.topk, limits::count);
}

}  // namespace

Config with_stages(Config config) {
  if (config.parts.stages.empty())
    throw InputError("the model has no prediction stages: {}", config.parts.no_stages);
  config.stages = std::ssize(config.parts.stages);
  return config;
}

Config tower_config(const Config& text, Index pixels, std::string_view tile_origin) {
  const TowerConfig& tower = text.parts.tower;
  if (tower.blocks == 0) throw InputError("the model has no vision tower: {}", text.parts.no_tower);
  const Index overview = tower.overview_grid * tower.patch;
  const Index crop = tower.crop_grid * tower.patch;
  if (pixels != overview && pixels != crop) {
    throw InputError("{}: the tile is {} pixels wide, expected {} (an overview) or {} (a crop)",
                     tile_origin, pixels, overview, crop);
  }
  const Index grid = pixels / tower.patch;
  return {.hidden = tower.width,
          .max_positions = grid * grid,
          .eps = tower.eps,
          .heads = {tower.heads, tower.heads, tower.width / tower.heads},
          .dense_width = tower.mlp_width,
          .layers = std::vector<LayerConfig>(tower.blocks),
          .parts = {.tower = tower},
          .grid = grid};
}

std::vector<std::string> warnings_about(const Config& config) {
  if (config.indexer.region > 0 ||
      std::ranges::none_of(config.layers, &LayerConfig::full_attention))
    return {};
  return {
      "sparse_config.enabled is false, so full-attention layers attend to every key. The "
      "release does that only up to 4,104 tokens"};
}

bool declares_fp8(const Config& config, const std::string& tensor) {
  const std::string experts = tensor.substr(0, tensor.find(".moe.")) + ".moe.experts";
  return config.quantized && !config.unconverted_modules.contains(experts) &&
         !config.unconverted_modules.contains(experts + ".w13_weight");
}

Config parse_config(std::string_view source, const std::string& origin) {
  require_few_keys(source, origin);
  const Json json = parse_json_object(source, origin);
  const JsonField top(json, origin);
  const JsonField text = top.has("text_config") ? top["text_config"] : top;
  check_model_type(top);
  check_model_type(text);
  check_architecture(text);
  expect(top, "tie_word_embeddings", false);

  Config config;
  config.hidden = text["hidden_size"].integer(1, limits::width);
  config.vocabulary = text["vocab_size"].integer(1, limits::count);
  const bool has_alias_only = text.has("max_seq_len") && !text.has("max_position_embeddings");
  config.max_positions =
      text[has_alias_only ? "max_seq_len" : "max_position_embeddings"].integer(1, limits::count);
  config.eps = positive(text["rms_norm_eps"]);
  config.heads = parse_heads(text);
  config.window = text["sliding_window"].integer(1, limits::count);
  config.dense_width = text["intermediate_size"].integer(1, limits::width);

  const Index layers = text["num_hidden_layers"].integer(1, limits::parts);
  const std::set<Index> moe_layers = parse_moe_layers(text, layers);
  if (!moe_layers.empty()) parse_moe(text, config);
  for (Index index = 0; index < layers; ++index) {
    LayerConfig layer = parse_layer(text, index, layers, config.heads.dim);
    layer.moe = moe_layers.contains(index);
    if (layer.full_attention && config.indexer.region == 0) {
      config.indexer = parse_indexer(text["sparse_config"], config.heads.groups);
    }
    config.layers.push_back(layer);
  }

  check_products(config, origin);
  config.parts = parse_other_parts(top, text, config);

  const JsonField& holder = top.has("quantization_config") ? top : text;
  if (holder.has("quantization_config")) parse_quantization(holder["quantization_config"], config);
  return config;
}

void parse_quant_config(std::string_view source, const std::string& origin, Config& config) {
  const Json json = parse_json_object(source, origin);
  const JsonField top(json, origin);
  if (top.has("quantization")) {
    parse_modelopt(top["quantization"], "exclude_modules", config);
  } else {
    parse_modelopt(top, "ignore", config);
  }
}

}  // namespace step5
