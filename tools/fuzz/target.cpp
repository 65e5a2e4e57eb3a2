#include "tools/fuzz/target.hpp"

#include <fstream>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5::fuzz {

void promise(bool is_kept, std::string_view what) {
  if (!is_kept) throw std::logic_error(fmt::format("it is not so that {}", what));
}

Path in_tree(const Path& relative) { return STEP5_SOURCE_DIR / relative; }

const Path& scratch() {
  static const ScratchFolder folder;
  return folder.path();
}

Path put(const Path& name, std::string_view bytes) {
  Path path = scratch() / name;
  std::filesystem::create_directories(path.parent_path());
  std::filesystem::remove(path);  // some file systems flush a file that is truncated
  if (std::ofstream(path, std::ios::binary) << bytes << std::flush) return path;
  throw EnvironmentError("{}: cannot write", path.string());
}

Path copy_of(const Path& relative) {
  Path copy = scratch() / relative.filename();
  std::filesystem::copy(in_tree(relative), copy, std::filesystem::copy_options::recursive);
  return copy;
}

std::string compact(std::string_view json) { return Json::parse(json).dump(); }

std::string compact_file(const Path& relative) { return compact(read_file(in_tree(relative))); }

std::string small_config() {
  return compact(R"({
    "num_hidden_layers": 2, "hidden_size": 4, "intermediate_size": 6, "vocab_size": 9,
    "max_position_embeddings": 64, "rms_norm_eps": 1e-5, "sliding_window": 3,
    "num_attention_heads": 4, "num_attention_groups": 2, "head_dim": 2, "rope_theta": 10000,
    "layer_types": ["sliding_attention", "full_attention"], "partial_rotary_factors": 1.0,
    "swiglu_limits": 7.0, "swiglu_limits_shared": 7.0, "moe_layers_enum": "1",
    "moe_num_experts": 3, "moe_top_k": 2, "moe_intermediate_size": 3, "share_expert_dim": 5,
    "moe_router_scaling_factor": 3.0, "quantization_config": {"quant_method": "fp8"},
    "sparse_config": {"proxy_dim": 4, "sparse_indexer_rope_dim": 2, "sparse_indexer_num_heads": 2,
                      "topk": 1, "region_block_size": 2}})");
}

const Model& small_model() {
  static const Model model = synthetic_model("small", small_config(), default_seed);
  return model;
}

std::string recorded(const Selection& selection) {
  const Model& model = small_model();
  const std::vector<Token> tokens = random_tokens(model.config, default_seed, 7);
  Recorder recorder(model.config, tokens, selection, scratch() / "recorded");
  recorder.finish(make_host_engine(model, cpu::evaluator())->feed(tokens, &recorder));
  return read_file(scratch() / "recorded");
}

void run_one_of(std::span<const Target> targets, std::string_view input) {
  if (input.empty()) return;
  targets[static_cast<unsigned char>(input.front()) % targets.size()].run(input.substr(1));
}

Seeds seeds_of_each(std::span<const Target> targets) {
  Seeds seeds;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    for (const std::string& seed : targets[i].seeds()) seeds.push_back(static_cast<char>(i) + seed);
  }
  return seeds;
}

}  // namespace step5::fuzz
