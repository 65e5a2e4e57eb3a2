#include "golden/converter/inspect.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <charconv>

#include "golden/converter/traps.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/whole_input.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"
#include "ref_cpu/checkpoint/parts.hpp"

namespace step5::converter {
namespace {

/// The layer in a tensor's name, or −1.
Index layer_of(std::string_view name) {
  constexpr std::string_view prefix = "model.layers.";
  Index layer = -1;
  if (name.starts_with(prefix)) std::from_chars(name.begin() + prefix.size(), name.end(), layer);
  return layer;
}

bool is_stack(std::string_view name) {
  return name.find(".moe.") != name.npos && name.find("_proj.") != name.npos;
}

/// The first expert's own tensor where the folder has one for each, and otherwise the name itself.
std::string stored_name(const Headers& headers, const std::string& name) {
  if (!is_stack(name)) return name;
  std::string single = expert_tensor_name(name, 0);
  const std::string weight = single.substr(0, single.rfind(".weight")) + ".weight";
  return headers.index.shard_of.contains(weight) ? single : name;
}

/// The model's tensors as the folder should hold them.
std::vector<TensorSpec> stored_tensors(const Model& model, const Headers& headers) {
  std::vector<TensorSpec> stored;
  for (const TensorSpec& spec : model.tensors) {
    if (stored_name(headers, spec.name) == spec.name) {
      stored.push_back(spec);
      continue;
    }
    for (Index expert = 0; expert < spec.shape[0]; ++expert) {
      stored.push_back({expert_tensor_name(spec.name, expert),
                        spec.type,
                        {spec.shape.begin() + 1, spec.shape.end()}});
    }
  }
  return stored;
}

/// Whether an entry of ModelOpt's ignore list covers "….weight". Engines call a stack's module
/// "moe.experts", and there "moe.gate*" is the router alone.
bool ignores(const std::string& glob, const std::string& weight) {
  const auto matches = [&](const std::string& module) {
    return ::fnmatch(glob.c_str(), module.c_str(), 0) == 0;
  };
  const auto covers = [&](std::string module) {
    while (module.find('.') != std::string::npos) {
      module.erase(module.rfind('.'));
      if (matches(module)) return true;
    }
    return false;
  };
  if (!is_stack(weight)) return covers(weight);
  const std::string router = weight.substr(0, weight.find(".moe.")) + ".moe.gate";
  return covers(expert_tensor_name(weight, 0)) || (covers(weight) && !matches(router));
}

/// The format that the config claims for "….weight".
std::string declared_format(const Config& config, const std::string& weight) {
  if (config.declares_nvfp4) {
    const auto ignores_it = [&](const std::string& glob) { return ignores(glob, weight); };
    return std::ranges::any_of(config.ignored_modules, ignores_it) ? "BF16" : "NVFP4";
  }
  if (!config.quantized || !is_stack(weight)) return "BF16";
  const std::string experts = fmt::format("model.layers.{}.moe.experts", layer_of(weight));
  const std::string fused =
      experts + (weight.find("down_proj") != weight.npos ? ".w2_weight" : ".w13_weight");
  return config.unconverted_modules.contains(fused) || config.unconverted_modules.contains(experts)
             ? "BF16"
             : "FP8";
}

/// Tells a Model which scales should exist, going by the best evidence: the index, then the
/// weight's stored type, then the config.
class ExpectedWeights : public WeightSource {
 public:
  ExpectedWeights(const Config& config, const Headers& headers)
      : config_(config), headers_(headers) {}

  bool contains(const std::string& name) const override {
    const std::string scales = stored_name(headers_, name);
    if (headers_.index.shard_of.contains(scales)) return true;
    const bool of_fp8 = scales.ends_with("_scale_inv");
    const std::string weight = scales.substr(0, scales.rfind("_scale"));
    if (const StoredTensor* stored = headers_.find(weight)) {
      return stored->spec.type == (of_fp8 ? DType::e4m3 : DType::u8);
    }
    return !headers_.index.shard_of.contains(weight) &&
           declared_format(config_, weight) == (of_fp8 ? "FP8" : "NVFP4");
  }
  void require(const TensorSpec& /*spec*/) const override {}
  Matrix read(const TensorSpec& spec, Index /*first_row*/, Index /*rows*/) const override {
    throw std::logic_error(spec.name + " is only expected");
  }

 private:
  const Config& config_;
  const Headers& headers_;
};

class Survey {
 public:
  Survey(const Model& model, const Headers& headers, Inspection& result)
      : model_(model),
        headers_(headers),
        tensors_(stored_tensors(model, headers)),
        result_(result) {}

  void list_layers() {
    for (std::size_t index = 0; index < model_.layers.size(); ++index) {
      const LayerWeights& w = model_.layers[index];
      LayerSurvey layer{model_.config.layers[index]};
      const FeedForward<Weight>& dense = layer.kind.moe ? w.shared : w.mlp;
      layer.attention = formats_of({w.q, w.k, w.v, w.o});
      layer.feed_forward = formats_of({dense.gate, dense.up, dense.down});
      for (const ExpertStack& stack : {w.experts.gate, w.experts.up, w.experts.down}) {
        if (stack.values) layer.stacks.push_back(format_of(stack.values));
      }
      layer.assumed = !is_listed(
          stored_name(headers_, (layer.kind.moe ? w.experts.gate.values : dense.gate).spec.name));
      result_.layers.push_back(layer);
    }
    if (!undeclared_.empty()) {
      result_.warnings.push_back(fmt::format(
          "the config's list of unquantised modules is wrong about {} of the weights ({}). The "
          "scales decide",
          undeclared_.size(), undeclared_.front()));
    }
  }

  void check_model_tensors() {
    for (const TensorSpec& spec : tensors_) {
      (is_stack(spec.name) ? result_.experts : result_.rest).add(spec.bytes());
      check_tensor(spec, result_.present);
    }
  }

  /// Pruning a part may leave a few of its tensors, so it counts as there only if most of them are.
  void check_part(const std::string& name, const std::vector<TensorSpec>& tensors) {
    if (tensors.empty()) return;
    PartSurvey& part = result_.parts.emplace_back(PartSurvey{name, "absent"});
    for (const TensorSpec& spec : tensors) part.expected.add(spec.bytes());
    const Index listed = std::ranges::count_if(
        tensors, [&](const TensorSpec& spec) { return is_listed(spec.name); });
    if (2 * listed <= part.expected.tensors) return;
    const std::size_t earlier = result_.mismatches.size();
    for (const TensorSpec& spec : tensors) check_tensor(spec, part.present);
    part.state = result_.mismatches.size() > earlier            ? "mismatched"
                 : part.present.tensors < part.expected.tensors ? "incomplete"
                                                                : "complete";
  }

  /// `prediction_layers` follow the model's own, where the config says how many.
  void check_other_tensors(std::optional<Index> prediction_layers) {
    std::set<std::string> used;
    for (const TensorSpec& spec : tensors_) used.insert(spec.name);
    for (const auto& [name, shard] : headers_.index.shard_of) {
      const StoredTensor* stored = headers_.find(name);
      if (stored == nullptr && headers_.files.contains(shard)) {
        mismatch("{} is not in {}, where the index puts it", name, shard);
      }
      if (used.contains(name)) continue;
      const std::string kind = skipped_kind(name, prediction_layers);
      if (kind.empty()) {
        mismatch("{} is there, and the config has no place for it", name);
      } else {
        result_.skipped[kind].add(stored != nullptr ? stored->spec.bytes() : 0);
      }
    }
    for (const auto& [shard, file] : headers_.files) {
      for (const auto& [name, tensor] : file->tensors()) {
        if (headers_.find(name) == &tensor) continue;
        result_.skipped[is_listed(name) ? "stray copies" : "unlisted"].add(tensor.spec.bytes());
      }
    }
  }

 private:
  template <class... Args>
  void mismatch(fmt::format_string<Args...> message, Args&&... args) {
    result_.mismatches.push_back(fmt::format(message, std::forward<Args>(args)...));
  }

  void check_tensor(const TensorSpec& spec, Tally& present) {
    const StoredTensor* stored = headers_.find(spec.name);
    if (headers_.is_index_whole && !is_listed(spec.name)) {
      mismatch("{} is not in {}, expected {}", spec.name, listing(), spec.describe());
    } else if (stored != nullptr && !satisfies(stored->spec, spec)) {
      mismatch("{} is {}, expected {}", spec.name, stored->spec.describe(), spec.describe());
    } else if (stored != nullptr && stored->data != nullptr) {
      present.add(spec.bytes());
    }
  }

  bool is_listed(const std::string& name) const { return headers_.index.shard_of.contains(name); }
  std::string listing() const {
    return headers_.index.listing.empty() ? single_shard_name : index_file_name;
  }

  /// Also compares it with what the config says.
  std::string format_of(const Weight& weight) {
    const Config& config = model_.config;
    const std::string& name = weight.spec.name;
    std::string format = weight.spec.type == DType::e4m3 ? "FP8" : "BF16";
    if (weight.nvfp4) format = "NVFP4";
    if ((format == "FP8" && !config.quantized) || (format == "NVFP4" && !config.declares_nvfp4)) {
      mismatch("{} is {}, which no quantization_config declares", name, format);
    } else if (format != declared_format(config, name)) {
      undeclared_.push_back(fmt::format("{} is {}", name, format));
    }
    return format;
  }

  std::string formats_of(std::initializer_list<Weight> weights) {
    std::set<std::string> formats;
    for (const Weight& weight : weights) formats.insert(format_of(weight));
    return fmt::format("{}", fmt::join(formats, "+"));
  }

  /// Empty for a tensor that would change the output if it were used.
  std::string skipped_kind(const std::string& name, std::optional<Index> prediction_layers) const {
    for (const char* suffix : {".input_scale", ".k_scale", ".v_scale"}) {
      if (name.ends_with(suffix)) return "activation scales";
    }
    const Index layer = layer_of(name);
    if (layer < 0)
      return name.starts_with("vision_") || name.starts_with("vit_") ? "vision" : "other";
    const Index beyond = layer - std::ssize(model_.layers);
    const bool is_of_indexer =
        name.find(".sparse_indexer_") != name.npos || name.ends_with(".ssmax_s");
    if (beyond < 0 && is_of_indexer && !warnings_about(model_.config).empty())
      return "disabled indexer";
    if (beyond < 0) return name.ends_with(".inv_freq") ? "other" : "";
    return beyond < prediction_layers.value_or(INT64_MAX) ? "multi-token prediction" : "";
  }

  const Model& model_;
  const Headers& headers_;
  std::vector<TensorSpec> tensors_;
  Inspection& result_;
  std::vector<std::string> undeclared_;
};

std::optional<Index> prediction_layers_in(const std::string& config_text) {
  const Json top = Json::parse(config_text);
  const Json& text = top.value("text_config", Json()).is_object() ? top["text_config"] : top;
  const Json count = text.value("num_nextn_predict_layers", Json());
  return count.is_number_integer() ? std::optional(count.get<Index>()) : std::nullopt;
}

}  // namespace

Inspection inspect(const Path& path) {
  Inspection result{path.string()};
  Headers headers;
  std::string config_text;
  if (!std::filesystem::is_directory(path)) {
    if (!std::filesystem::is_regular_file(path) || path.extension() != ".json") {
      throw InputError("{}: is not a folder, expected a checkpoint folder or a config.json",
                       path.string());
    }
    config_text = read_document(path);
    result.config = parse_config(config_text, path.string());
    result.missing.emplace_back("the weights: only a config was given");
  } else {
    headers = read_headers(path, result);
    if (std::filesystem::exists(path / journal_file_name)) {
      result.missing.insert(result.missing.begin(),
                            "the rest of a conversion: run `step5 convert` again to finish it");
    } else if (result.shards.empty() && !std::filesystem::exists(path / config_file_name)) {
      throw InputError("{}: has no config.json and no weights, expected a checkpoint",
                       path.string());
    }
    if (!std::filesystem::exists(path / config_file_name)) {
      result.missing.push_back(fmt::format("{} is not there", config_file_name));
      return result;
    }
    config_text = read_document(path / config_file_name);
    result.config = read_config(path, headers.index);
  }

  Config config = *result.config;
  config.has_nvfp4 = true;  // leaves the question to ExpectedWeights
  const Model model(path.string(), config, std::make_shared<ExpectedWeights>(config, headers));
  Survey survey(model, headers, result);
  survey.check_model_tensors();
  survey.check_other_tensors(prediction_layers_in(config_text));
  const PartTensors parts = tensors_of_parts(model);
  for (std::size_t stage = 0; stage < parts.stages.size(); ++stage)
    survey.check_part(fmt::format("mtp.{}", stage), parts.stages[stage]);
  survey.check_part("vision", parts.tower);
  survey.list_layers();
  std::ranges::copy(warnings_about(config), std::back_inserter(result.warnings));
  warn_of_traps(model, headers, result);
  return result;
}

}  // namespace step5::converter
