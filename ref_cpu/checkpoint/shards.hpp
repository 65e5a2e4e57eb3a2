#pragma once

#include "ref_cpu/checkpoint/model.hpp"

namespace step5 {

constexpr const char* config_file_name = "config.json";
constexpr const char* index_file_name = "model.safetensors.index.json";
constexpr const char* single_shard_name = "model.safetensors";

/// Opens a checkpoint folder through mmap. The index decides where each tensor is; tensors and
/// shards that the text model does not use are left alone.
Model open_checkpoint(const Path& folder);

}  // namespace step5
