#include "tools/adapters/llama_cpp/conversion.hpp"

#include <ggml-cpp.h>
#include <llama.h>

#include <algorithm>

#include "conformance/certify/protocol/wanted.hpp"
#include "fixtures/probes.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/checkpoint/gguf.hpp"

namespace step5::llama {
namespace {

const std::map<std::string, llama_ftype> file_types{
    {"F32", LLAMA_FTYPE_ALL_F32},      {"F16", LLAMA_FTYPE_MOSTLY_F16},
    {"BF16", LLAMA_FTYPE_MOSTLY_BF16}, {"Q8_0", LLAMA_FTYPE_MOSTLY_Q8_0},
    {"Q6_K", LLAMA_FTYPE_MOSTLY_Q6_K}, {"Q5_K_M", LLAMA_FTYPE_MOSTLY_Q5_K_M},
    {"Q5_0", LLAMA_FTYPE_MOSTLY_Q5_0}, {"Q4_K_M", LLAMA_FTYPE_MOSTLY_Q4_K_M},
    {"Q4_0", LLAMA_FTYPE_MOSTLY_Q4_0}, {"Q3_K_M", LLAMA_FTYPE_MOSTLY_Q3_K_M},
    {"Q2_K", LLAMA_FTYPE_MOSTLY_Q2_K}};

/// step35 has one RoPE for each kind of layer.
Rope rope_of(const Config& config, bool full_attention) {
  std::optional<Rope> rope;
  for (const LayerConfig& layer : config.layers) {
    if (layer.full_attention != full_attention) continue;
    if (rope.value_or(layer.rope) != layer.rope)
      throw InputError("layers of one kind differ in RoPE, which llama.cpp cannot express");
    rope = layer.rope;
  }
  return rope.value_or(config.layers.front().rope);
}

void describe(const Config& config, gguf_context* gguf) {
  const auto key = [](const std::string& name) { return "step35." + name; };
  const auto count = [&](const std::string& name, Index value) {
    gguf_set_val_u32(gguf, key(name).c_str(), static_cast<std::uint32_t>(value));
  };
  const auto real = [&](const std::string& name, float value) {
    gguf_set_val_f32(gguf, key(name).c_str(), value);
  };
  gguf_set_val_str(gguf, "general.architecture", "step35");
  gguf_set_val_str(gguf, "tokenizer.ggml.model", "none");
  count("vocab_size", config.vocabulary);
  count("block_count", std::ssize(config.layers));
  count("context_length", config.max_positions);
  count("embedding_length", config.hidden);
  count("feed_forward_length", config.dense_width);

  count("attention.head_count", config.heads.count);
  count("attention.head_count_kv", config.heads.groups);
  count("attention.key_length", config.heads.dim);
  count("attention.value_length", config.heads.dim);
  count("attention.sliding_window", config.window);
  real("attention.layer_norm_rms_epsilon", config.eps);
  count("rope.dimension_count", 2 * rope_of(config, true).span);  // step35 halves it
  count("rope.dimension_count_swa", rope_of(config, false).span);
  real("rope.freq_base", rope_of(config, true).theta);
  real("rope.freq_base_swa", rope_of(config, false).theta);

  count("expert_count", config.experts);
  count("expert_used_count", config.slots);
  count("expert_feed_forward_length", config.expert_width);
  count("expert_shared_feed_forward_length", config.shared_width);
  real("expert_weights_scale", config.routed_scale);
  gguf_set_val_bool(gguf, key("expert_weights_norm").c_str(), true);

  std::vector<std::int8_t> slides;
  std::vector<float> of_experts;
  std::vector<float> of_others;  // the dense MLP takes the shared expert's
  for (const LayerConfig& layer : config.layers) {
    slides.push_back(layer.full_attention ? 0 : 1);
    of_experts.push_back(layer.swiglu_limit);
    of_others.push_back(layer.moe ? layer.shared_limit : layer.swiglu_limit);
  }
  const auto list = [&](const std::string& name, gguf_type type, const auto& values) {
    gguf_set_arr_data(gguf, key(name).c_str(), type, values.data(), values.size());
  };
  list("attention.sliding_window_pattern", GGUF_TYPE_BOOL, slides);
  list("swiglu_clamp_exp", GGUF_TYPE_FLOAT32, of_experts);
  list("swiglu_clamp_shexp", GGUF_TYPE_FLOAT32, of_others);
}

/// llama-server spells every token, and refuses a prompt that fills the model's context.
void describe_for_server(const Config& config, gguf_context* gguf) {
  std::vector<std::string> words(config.vocabulary);
  std::vector<const char*> texts;
  for (std::string& word : words) {
    word = fmt::format("{}{}", probe_token_prefix, texts.size());
    texts.push_back(word.c_str());
  }
  gguf_set_val_str(gguf, "tokenizer.ggml.model", "rwkv");  // it needs no merges and no bytes
  gguf_set_arr_str(gguf, "tokenizer.ggml.tokens", texts.data(), texts.size());
  gguf_set_val_u32(gguf, "step35.context_length",
                   static_cast<std::uint32_t>(certify::dense_limit(config) + 1));
}

/// A lone matrix is a stack of one.
std::vector<ExpertStack> stacks_of(const Model& model) {
  std::vector<ExpertStack> stacks{{model.embedding}, {model.final_norm}, {model.lm_head}};
  for (const LayerWeights& w : model.layers) {
    for (const Weight& weight :
         {w.attn_norm, w.q, w.k, w.v, w.g, w.o, w.q_norm, w.k_norm, w.ffn_norm, w.mlp.gate,
          w.mlp.up, w.mlp.down, w.router, w.router_bias, w.shared.gate, w.shared.up, w.shared.down})
      stacks.push_back({weight});
    stacks.insert(stacks.end(), {w.experts.gate, w.experts.up, w.experts.down});
  }
  std::erase_if(stacks, [](const ExpertStack& stack) { return !stack.values; });
  return stacks;
}

/// llama.cpp's converters keep vectors and the router in F32.
DType stored_type(const TensorSpec& spec) {
  return spec.shape.size() == 1 || spec.name.ends_with("moe.gate.weight") ? DType::f32
                                                                          : DType::bf16;
}

void write_in_bf16(const Model& model, Reader reader, const Path& path) {
  const std::vector<ExpertStack> stacks = stacks_of(model);
  const gguf_context_ptr gguf(gguf_init_empty());
  const ggml_context_ptr shapes(ggml_init({stacks.size() * ggml_tensor_overhead(), nullptr, true}));
  describe(model.config, gguf.get());
  if (reader == Reader::server) describe_for_server(model.config, gguf.get());
  for (const ExpertStack& stack : stacks) {
    const TensorSpec& spec = stack.values.spec;
    const std::vector<std::int64_t> lengths(spec.shape.rbegin(), spec.shape.rend());
    ggml_tensor* tensor = ggml_new_tensor(
        shapes.get(), stored_type(spec) == DType::f32 ? GGML_TYPE_F32 : GGML_TYPE_BF16,
        static_cast<int>(lengths.size()), lengths.data());
    gguf_add_tensor(gguf.get(), ggml_set_name(tensor, gguf_name(spec.name).value().c_str()));
  }

  AtomicFile file(path);
  std::vector<std::byte> header(gguf_get_meta_size(gguf.get()));
  gguf_get_meta_data(gguf.get(), header.data());
  file.write_at(0, header);
  for (Index i = 0; i < std::ssize(stacks); ++i) {
    const TensorSpec& spec = stacks[i].values.spec;
    auto at = static_cast<Index>(header.size() + gguf_get_tensor_offset(gguf.get(), i));
    const bool is_stack = spec.shape.size() == 3;
    for (Index matrix = 0; matrix < (is_stack ? spec.shape[0] : 1); ++matrix) {
      std::vector<float> values =
          (is_stack ? stacks[i].dequantized(matrix) : stacks[i].values.dequantized()).floats();
      if (is_norm_weight(spec.name)) std::ranges::for_each(values, [](float& w) { w += 1; });
      const Matrix stored = make_matrix(stored_type(spec), values, spec.columns());
      file.write_at(at, stored.bytes());
      at += std::ssize(stored.bytes());
    }
    file.write_at(at, std::vector<std::byte>(-at & (GGUF_DEFAULT_ALIGNMENT - 1)));
  }
  file.commit();
}

}  // namespace

std::vector<std::string> weight_types() {
  std::vector<std::string> names;
  names.reserve(file_types.size());
  for (const auto& [name, type] : file_types) names.push_back(name);
  return names;
}

void write_gguf(const Model& model, const std::string& weight_type, Reader reader,
                const Path& path) {
  if (weight_type == "BF16") return write_in_bf16(model, reader, path);
  const ScratchFolder scratch;
  const Path source = scratch.path() / "source.gguf";
  const Path quantised = scratch.path() / "quantised.gguf";
  write_in_bf16(model, reader, source);
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = file_types.at(weight_type);
  if (llama_model_quantize(source.c_str(), quantised.c_str(), &params) != 0)
    throw EnvironmentError("llama.cpp could not quantise {} to {}", model.name, weight_type);
  AtomicFile file(path);
  file.write_at(0, MappedFile(quantised).bytes());
  file.commit();
}

}  // namespace step5::llama
