// Short hashes that tell one run's inputs from another's.
#pragma once

#include "ref_cpu/checkpoint/model.hpp"

namespace step5::resume {

/// Covers the config, and the first, middle and last row of each tensor. The model's name and the
/// division into shards do not count, so a folder may move or be fetched again.
std::string model_term(const Model& model);

/// Covers every byte of the tensors up to 1 MiB. Among them are the norms and the FP8 scales, which
/// tell of the rows that model_term() leaves out.
std::string small_tensors_term(const Model& model);
constexpr const char* small_tensors_name = "small tensors";

/// Covers every byte of a safetensors file, or of a folder's. An empty path stands for none.
std::string files_term(const Path& path);

std::string text_term(const std::string& text);

}  // namespace step5::resume
