#include "golden/converter/settings.hpp"

#include "ref_cpu/base/json.hpp"
#include "ref_cpu/formats/nvfp4.hpp"

namespace step5::converter {

void write_settings(const Source& source, const ConversionPlan& plan, const LockedFolder& folder) {
  Json weight_map;
  Index total_bytes = 0;
  std::set<std::string> kept;
  std::set<std::string> quantized;
  for (const Job& job : plan.jobs()) {
    const SafetensorsFile shard(folder.path() / job.name);
    for (const auto& [name, tensor] : shard.tensors()) {
      if (!plan.lists(name)) continue;
      weight_map[name] = job.name;
      total_bytes += tensor.spec.bytes();
      if (tensor.spec.shape.size() < 2 || !name.ends_with("weight")) continue;
      (shard.find(name + "_scale_2") ? quantized : kept).insert(name.substr(0, name.rfind('.')));
    }
  }
  const OrderedJson ignore = ignore_globs(kept, quantized);
  const OrderedJson producer{{"name", journal_format.name},
                             {"version", std::to_string(journal_format.version)}};

  const OrderedJson quantization{{"quant_algo", "NVFP4"},
                                 {"kv_cache_quant_algo", nullptr},
                                 {"group_size", nvfp4_block},
                                 {"exclude_modules", ignore}};
  folder.write(quant_config_file_name,
               to_text({{"producer", producer}, {"quantization", quantization}}));

  OrderedJson metadata = OrderedJson::parse(source.listing().metadata);
  metadata["total_size"] = total_bytes;
  folder.write(index_file_name, to_text({{"metadata", metadata}, {"weight_map", weight_map}}));

  OrderedJson config = OrderedJson::parse(source.listing().config);
  if (config.contains("text_config") && config["text_config"].is_object()) {
    config["text_config"].erase("quantization_config");
  }
  config["quantization_config"] = {{"quant_method", "modelopt"},
                                   {"quant_algo", "NVFP4"},
                                   {"group_size", nvfp4_block},
                                   {"ignore", ignore},
                                   {"producer", producer}};
  folder.write(config_file_name, to_text(config));
}

}  // namespace step5::converter
