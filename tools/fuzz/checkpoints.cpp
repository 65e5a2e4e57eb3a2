// A checkpoint's three kinds of file.

#include "fixtures/custom_config.hpp"
#include "fixtures/fixtures.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"
#include "ref_cpu/checkpoint/shards.hpp"
#include "ref_cpu/scalar/scalar.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "tools/fuzz/target.hpp"

namespace step5::fuzz {
namespace {

constexpr const char* stored_checkpoint = "tools/tests/samples/nvfp4-v1";

void read_first_rows(const Model& model) {
  for (const TensorSpec& spec : model.tensors) {
    const Matrix row = model.source->read(spec, 0, 1);
    if (is_float(row.type)) row.floats();
  }
}

void run_safetensors(std::string_view input) {
  const Path path = put("input.safetensors", input);
  const SafetensorsFile file(path, SafetensorsFile::Truncation::allowed);
  for (const auto& [name, tensor] : file.tensors()) {
    if (tensor.data == nullptr) continue;
    const Index begin = tensor.data - file.mapping().bytes().data();  // ASan cannot see into a map
    promise(begin >= 0 && begin + tensor.spec.bytes() <= std::ssize(input), "it is in the file");
    if (!is_readable(tensor.spec.type)) continue;
    const std::size_t count =
        is_float(tensor.spec.type) ? tensor.floats().size() : tensor.integers().size();
    promise(static_cast<Index>(count) == tensor.spec.rows() * tensor.spec.columns(),
            "its rows are whole");
  }
  if (file.whole_bytes() > std::ssize(input)) {
    const SafetensorsFile refused(path);
    promise(false, "a truncated file is refused");
  }
  if (input.find("model.") != input.npos) read_first_rows(with_overlay(small_model(), path));
}

Seeds safetensors_seeds() {
  const std::vector<TensorSpec> overlay{
      {"model.norm.weight", DType::f32, {4}},
      {"model.layers.1.moe.experts.0.up_proj.weight", DType::bf16, {3, 4}},
      {"model.layers.1.moe.down_proj.weight", DType::e4m3, {3, 4, 3}},
      {"model.layers.1.moe.down_proj.weight_scale_inv", DType::f32, {3, 1, 1}}};
  SafetensorsWriter file(scratch() / "overlay", overlay, {{"format", "pt"}});
  for (const TensorSpec& spec : overlay) file.append(spec.name, std::vector(spec.elements(), 1.0F));
  file.commit();
  return {read_file(scratch() / "overlay"),
          read_file(in_tree("conformance/vectors/tests/sample/embed/custom/typical") /
                    "inputs.safetensors")};
}

bool is_quick_to_run(const Model& model) {
  Index weights = 0;
  for (const TensorSpec& spec : model.tensors) weights += std::min<Index>(spec.elements(), 1 << 20);
  return weights < 5000;
}

void run_config(std::string_view input) {
  if (input.find("quant_algo") != input.npos && input.find("hidden_size") == input.npos) {
    Config config;
    return parse_quant_config(input, quant_config_file_name, config);
  }
  const Model model = synthetic_model(config_file_name, input, default_seed);
  for (const TapId id : taps_of(model.config)) {
    promise(row_width(model.config, id.tap, 64) > 0, "every tap has a width");
  }
  if (is_quick_to_run(model)) {
    const std::vector<Token> tokens = random_tokens(model.config, default_seed, 5);
    const std::vector<float> scalar = make_host_engine(model, scalar::evaluate)->feed(tokens);
    const std::vector<float> vector = make_host_engine(model, cpu::evaluator())->feed(tokens);
    promise(std::ranges::equal(std::as_bytes(std::span(scalar)), std::as_bytes(std::span(vector))),
            "the back ends agree");
  }
  if (model.layers.size() > 8) return;
  customize_config(input, {"num_hidden_layers=3", "head_dim=6"}, config_file_name);
}

Seeds config_seeds() {
  return {small_config(), compact(fixture_config("mini-bf16")),
          compact_file(Path(stored_checkpoint) / config_file_name),
          compact_file(Path(stored_checkpoint) / quant_config_file_name)};
}

void run_index(std::string_view input) {
  static const Path folder = copy_of(stored_checkpoint);
  put(folder / index_file_name, input);
  for (const auto& [tensor, shard] : read_shard_index(folder).shard_of) {
    promise(!shard.starts_with('/') && !shard.starts_with("../"), "a shard is in the folder");
  }
  const Model model = input.size() % 2 == 0 ? open_checkpoint(folder)  //
                                            : open_partial_checkpoint(folder);
  read_first_rows(model);
  model.layers.front().q.dequantized();
  model.layers.front().experts.down.dequantized(1);
}

Seeds index_seeds() {
  const std::string whole = compact_file(Path(stored_checkpoint) / index_file_name);
  return {whole, whole + "\n"};
}

}  // namespace

const Target safetensors{run_safetensors, safetensors_seeds};
const Target config{run_config, config_seeds};
const Target shard_index{run_index, index_seeds};

}  // namespace step5::fuzz
