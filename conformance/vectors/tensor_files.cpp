#include "conformance/vectors/tensor_files.hpp"

#include "golden/import/npy.hpp"
#include "ref_cpu/base/folder.hpp"

namespace step5::vectors {
namespace {

Tensor copy_of(const StoredTensor& stored) {
  stored.spec.require_readable("tensor " + printable(stored.spec.name));
  return {stored.spec.type, stored.spec.shape, {stored.data, stored.data + stored.spec.bytes()}};
}

/// Raw bytes have no header, so their number tells the type: the output's own, or 32 bits.
TensorSpec raw_output_spec(const Path& path, Index bytes, const Task& task) {
  const TensorSpec own{"", type_of(task.tap()), task.output_shape()};
  TensorSpec spec = own;
  if (bytes == spec.bytes()) return spec;
  if (is_float(spec.type)) spec.type = DType::f32;
  if (task.tap() == Tap::regions) --spec.shape.back();  // without the query's own
  if (bytes == spec.bytes()) return spec;
  throw InputError(
      "{}: has {} bytes, expected {} for {}{}", path.string(), bytes, own.bytes(), own.describe(),
      spec.bytes() == own.bytes() ? ""
                                  : fmt::format(" or {} for {}", spec.bytes(), spec.describe()));
}

}  // namespace

void make_folder(const Path& path) { step5::make_folder(path); }

void write_safetensors(const Path& path, const NamedTensors& tensors) {
  std::vector<TensorSpec> specs;
  for (const auto& [name, tensor] : tensors) specs.push_back({name, tensor->type, tensor->shape});
  SafetensorsWriter file(path, specs);
  for (const auto& [name, tensor] : tensors) file.append(name, tensor->bytes);
  file.commit();
}

void write_raw(const Path& path, const Tensor& tensor) {
  AtomicFile file(path);
  file.write_at(0, tensor.bytes);
  file.commit();
}

Tensor read_tensor(const Path& path, const TensorSpec& spec) {
  if (path.extension() != ".safetensors") {
    const MappedFile file(path);
    Tensor tensor{spec.type, spec.shape, {file.bytes().begin(), file.bytes().end()}};
    require_sound(tensor, path.string() + ":");
    return tensor;
  }
  const SafetensorsFile file(path);
  const StoredTensor& stored = file.at(spec.name);
  if (stored.spec.type == spec.type && stored.spec.shape == spec.shape) return copy_of(stored);
  throw InputError("{}: tensor {} is {}, expected {} as in the manifest", path.string(),
                   printable(spec.name), stored.spec.describe(), spec.describe());
}

std::optional<Path> find_output(const Path& folder) {
  std::optional<Path> found;
  for (const char* name : {"output.safetensors", "output.npy", "output.bin"}) {
    std::error_code no_such_name;
    if (!std::filesystem::exists(folder / name, no_such_name)) continue;
    if (found) {
      throw InputError("{}: holds both {} and {}, expected one output", folder.string(),
                       found->filename().string(), name);
    }
    found = folder / name;
  }
  return found;
}

Tensor read_output_file(const Path& path, const Task& task) {
  if (path.extension() == ".safetensors") {
    const SafetensorsFile file(path);
    return copy_of(file.tensors().size() == 1 ? file.tensors().begin()->second : file.at("output"));
  }
  const MappedFile file(path);
  if (path.extension() == ".npy") return copy_of(NpyArray(file.bytes(), path.string()).tensor());
  return copy_of({raw_output_spec(path, std::ssize(file.bytes()), task), file.bytes().data()});
}

}  // namespace step5::vectors
