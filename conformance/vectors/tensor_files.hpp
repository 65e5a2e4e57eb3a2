// Tensors as files: safetensors, raw bytes, and for a kernel's output also .npy.
#pragma once

#include <optional>

#include "conformance/vectors/task.hpp"

namespace step5::vectors {

using NamedTensors = std::map<std::string, const Tensor*>;

void make_folder(const Path& path);

void write_safetensors(const Path& path, const NamedTensors& tensors);
void write_raw(const Path& path, const Tensor& tensor);

/// The tensor `spec` names in a safetensors file, or all of any other file.
Tensor read_tensor(const Path& path, const TensorSpec& spec);

/// The one output file in a case's folder, if there is one.
std::optional<Path> find_output(const Path& folder);
Tensor read_output_file(const Path& path, const Task& task);

}  // namespace step5::vectors
