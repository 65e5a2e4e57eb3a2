// NVFP4 models held in memory, for the tests of every folder.
#pragma once

#include "ref_cpu/formats/nvfp4.hpp"
#include "ref_cpu/tests/support/tiny.hpp"

namespace step5::testing {

/// A BF16 source, with the tensors that quantize() is given stored as NVFP4.
class QuantizedWeights : public WeightSource {
 public:
  explicit QuantizedWeights(std::shared_ptr<const WeightSource> base) : base_(std::move(base)) {}

  void quantize(const Weight& weight) {
    const Nvfp4Tensors stored = nvfp4_tensors(weight.spec);
    const std::vector<float> values = weight.floats();
    std::vector<std::uint8_t> codes(stored.codes.bytes());
    std::vector<std::uint8_t> scales(stored.block_scales.bytes());
    std::vector<float> globals(stored.global_scales.elements());
    const std::size_t size = values.size() / globals.size();
    for (std::size_t i = 0; i < globals.size(); ++i) {
      const auto matrix = std::span(values).subspan(i * size, size);
      globals[i] = nvfp4_global_scale(fabsf(std::ranges::max(matrix, {}, fabsf)));
      quantize_nvfp4(matrix, globals[i], &codes[i * size / 2], &scales[i * size / nvfp4_block]);
    }
    put(stored.codes.name, std::as_bytes(std::span(codes)));
    put(stored.block_scales.name, std::as_bytes(std::span(scales)));
    put(stored.global_scales.name, std::as_bytes(std::span(globals)));
  }

  void put(const std::string& name, std::span<const std::byte> bytes) {
    tensors[name].assign(bytes.begin(), bytes.end());
  }

  bool contains(const std::string& name) const override { return tensors.contains(name); }
  void require(const TensorSpec& /*spec*/) const override {}
  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override {
    if (!contains(spec.name)) return base_->read(spec, first_row, rows);
    Matrix matrix{spec.type, rows, spec.columns(), tensors.at(spec.name).data(), {}};
    matrix.data = matrix.row_bytes(first_row);
    return matrix;
  }

  std::map<std::string, std::vector<std::byte>> tensors;

 private:
  std::shared_ptr<const WeightSource> base_;
};

/// odd_config(), with inputs that are multiples of 16 and of little else, and no FP8.
inline Model blockable_model(Seed seed) {
  Json config = Json::parse(odd_config());
  config.erase("quantization_config");
  config["text_config"].merge_patch(R"({"hidden_size": 144, "intermediate_size": 80,
    "head_dim": 24, "moe_intermediate_size": 176, "share_expert_dim": 48})"_json);
  return synthetic_model("blockable", config.dump(), seed);
}

/// odd_config(), with experts that the CPU's packed NVFP4 kernel can take.
inline Model packable_model(Seed seed) {
  Json config = Json::parse(odd_config());
  config.erase("quantization_config");
  config["text_config"].merge_patch(R"({"hidden_size": 512, "intermediate_size": 80,
    "head_dim": 24, "moe_intermediate_size": 512, "share_expert_dim": 48})"_json);
  return synthetic_model("packable", config.dump(), seed);
}

/// The same model with NVFP4 wherever it may stand.
inline Model in_nvfp4(const Model& model) {
  const auto weights = std::make_shared<QuantizedWeights>(model.source);
  weights->quantize(model.lm_head);
  for (const LayerWeights& w : model.layers) {
    for (const Weight& weight :
         {w.q, w.k, w.v, w.g, w.o, w.indexer.q, w.indexer.k, w.indexer.z, w.mlp.gate, w.mlp.up,
          w.mlp.down, w.shared.gate, w.shared.up, w.shared.down, w.experts.gate.values,
          w.experts.up.values, w.experts.down.values}) {
      if (weight) weights->quantize(weight);
    }
  }
  Config config = model.config;
  config.has_nvfp4 = true;
  return {model.name + " in NVFP4", config, weights};
}

}  // namespace step5::testing
