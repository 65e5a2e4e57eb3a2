// A folder of cases: manifest.json, and a subfolder for each case.
#include <cstring>

#include "conformance/vectors/cases/blueprint.hpp"
#include "conformance/vectors/tensor_files.hpp"
#include "conformance/vectors/trial.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/base/whole_input.hpp"

namespace step5::vectors {
namespace {

namespace fs = std::filesystem;

constexpr const char* manifest_name = "manifest.json";
constexpr const char* manifest_format = "step5-vectors";
constexpr Index manifest_version = 1;
constexpr const char* rows_suffix = ".rows";

OrderedJson tensor_entry(DType type, const Shape& shape) {
  return {{"dtype", name_of(type)}, {"shape", shape}};
}

/// Writes tensors into `stem`.safetensors, or each into a raw file, and returns their entries.
OrderedJson write_tensors(const Path& folder, const std::string& stem, const NamedTensors& tensors,
                          bool raw) {
  OrderedJson entries;
  for (const auto& [name, tensor] : tensors) {
    const std::string file = raw ? name + ".bin" : stem + ".safetensors";
    entries[name] = tensor_entry(tensor->type, tensor->shape);
    entries[name]["file"] = file;
    if (!tensor->rows.empty()) entries[name]["extent"] = tensor->extent;
    if (raw) write_raw(folder / file, *tensor);
  }
  if (!raw) write_safetensors(folder / (stem + ".safetensors"), tensors);
  return entries;
}

OrderedJson write_case(const Case& problem, const Path& folder, const WriteOptions& options) {
  make_folder(folder);
  std::map<std::string, Tensor> places;
  NamedTensors inputs;
  for (const auto& [name, tensor] : problem.inputs) {
    inputs[name] = &tensor;
    if (tensor.rows.empty()) continue;
    const auto bytes = std::as_bytes(std::span(tensor.rows));
    places[name] = {DType::i64, {std::ssize(tensor.rows)}, {bytes.begin(), bytes.end()}};
    inputs[name + rows_suffix] = &places[name];
  }
  OrderedJson settings = OrderedJson::object();
  for (const auto& [name, value] : problem.settings) {
    settings[name] =
        value == std::floor(value) ? OrderedJson(std::llround(value)) : OrderedJson(value);
  }
  const Task task = task_of(problem);
  OrderedJson entry{{"id", problem.id},
                    {"op", problem.op},
                    {"purpose", problem.purpose},
                    {"settings", settings},
                    {"inputs", write_tensors(folder, "inputs", inputs, options.raw)},
                    {"output", tensor_entry(type_of(task.tap()), task.output_shape())}};
  if (options.with_expected) {
    const Tensor expected = expected_output(problem);
    entry.update(write_tensors(folder, "expected", {{"expected", &expected}}, options.raw));
  }
  return entry;
}

Json read_manifest(const Path& folder) {
  const Path path = folder / manifest_name;
  if (!fs::exists(path)) {
    throw InputError("{}: has no {}, expected a folder from `step5 vectors`", folder.string(),
                     manifest_name);
  }
  Json json = parse_json_object(read_document(path), path.string());
  JsonField(json, path.string()).require_format(manifest_format, manifest_version);
  return json;
}

/// A path that stays inside the folder.
std::string inner_path(const JsonField& field) {
  const Path path = field.string();
  if (path.empty() || path.is_absolute() || std::ranges::count(path, "..") > 0) {
    field.fail("a path inside the folder");
  }
  return path;
}

Tensor read_input(const Path& folder, const JsonField& inputs, const std::string& name) {
  const JsonField entry = inputs[name];
  const std::optional<DType> type = dtype_named(entry["dtype"].string());
  if (!type) entry["dtype"].fail("a type such as F32, BF16, F8_E4M3 or I32");
  TensorSpec spec{name, *type, {}};
  if (entry["shape"].list_size() > limits::axes) {
    entry["shape"].fail(fmt::format("at most {} axes", limits::axes));
  }
  for (Index axis = 0; axis < entry["shape"].list_size(); ++axis) {
    spec.shape.push_back(entry["shape"][axis].integer(0, INT32_MAX));
  }
  Tensor tensor = read_tensor(folder / inner_path(entry["file"]), spec);
  if (!entry.has("extent") || name.ends_with(rows_suffix)) return tensor;

  const Tensor places = read_input(folder, inputs, name + rows_suffix);
  if (is_float(places.type)) inputs[name + rows_suffix]["dtype"].fail("an integer type");
  tensor.rows = StoredTensor{{"", places.type, places.shape}, places.bytes.data()}.integers();
  tensor.extent = entry["extent"].integer(1, INT64_MAX);
  return tensor;
}

Result check_case(const Case& problem, const Path& folder, const Profile& profile) {
  const Task task = task_of(problem);  // a broken case is not the kernel's fault
  Result unjudged{
      .id = problem.id,
      .purpose = problem.purpose,
      .status = Result::Status::missing,
      .detail = printable(folder.string()) + " has no output.safetensors, .npy or .bin"};
  Tensor output;
  try {
    const std::optional<Path> path = find_output(folder);
    if (!path) return unjudged;
    output = read_output_file(*path, task);
    read_output(task, output, path->string() + ": the output");
  } catch (const InputError& error) {
    unjudged.status = Result::Status::unreadable;
    unjudged.detail = error.what();
    return unjudged;
  }
  return judge(problem, output, profile);
}

/// A selector with no order breaks a lone tie upward half of the time.
void agree_on_ties(std::vector<Result>& results) {
  const std::vector<std::string> unordered{std::string(unordered_ties().id)};
  if (std::ranges::count(results, unordered, &Result::causes) == 0) return;
  for (Result& result : results) {
    if (std::ranges::count(result.causes, "regions-tie-high") > 0) result.causes = unordered;
  }
}

}  // namespace

std::vector<std::string> write_vectors(const Selection& selection, const Path& folder,
                                       const WriteOptions& options) {
  std::vector<std::string> ids = case_ids(selection);
  make_folder(folder);
  if (!fs::is_empty(folder)) {
    if (!fs::exists(folder / manifest_name)) {
      throw InputError("{}: holds other files, expected a new or empty folder, or earlier vectors",
                       folder.string());
    }
    read_manifest(folder);
  }
  // Until the last case is written the manifest lists none, so no reader meets a mix of two runs.
  OrderedJson manifest{{"format", manifest_format},
                       {"version", manifest_version},
                       {"seed", selection.seed},
                       {"cases", OrderedJson::array()}};
  write_file(folder / manifest_name, to_text(manifest));
  for (const std::string& id : ids) {
    if (options.progress) options.progress(id, std::ssize(manifest["cases"]), std::ssize(ids));
    manifest["cases"].push_back(write_case(make_case(id, selection), folder / id, options));
  }
  write_file(folder / manifest_name, to_text(manifest));
  return ids;
}

struct Folder::Manifest {
  Path folder;
  Json json;
  std::map<std::string, Index> places;  ///< in the list of cases

  JsonField cases() const { return JsonField(json, (folder / manifest_name).string())["cases"]; }
};

Folder::Folder(const Path& path, const std::vector<std::string>& patterns) {
  const auto manifest = std::make_shared<Manifest>(Manifest{path, read_manifest(path)});
  const JsonField cases = manifest->cases();
  if (cases.list_size() == 0) cases.fail("at least one case; did `step5 vectors` finish?");
  for (Index i = 0; i < cases.list_size(); ++i) {
    ids_.push_back(inner_path(cases[i]["id"]));
    if (!manifest->places.emplace(ids_.back(), i).second) cases[i]["id"].fail("each id once");
  }
  ids_ = matching(ids_, patterns, path.string());
  manifest_ = manifest;
}

Index Folder::left_out() const { return std::ssize(manifest_->places) - std::ssize(ids_); }

Case Folder::read(const std::string& id) const {
  if (!manifest_->places.contains(id)) {
    throw InputError("{}: has no case {}, expected an id from its manifest",
                     manifest_->folder.string(), printable(id));
  }
  const JsonField entry = manifest_->cases()[manifest_->places.at(id)];
  Case problem{.op = entry["op"].string(), .id = id, .purpose = entry["purpose"].string()};
  const JsonField settings = entry["settings"];
  for (const auto& [name, ignored] : settings.object().items()) {
    problem.settings[name] = settings[name].number();
  }
  const JsonField inputs = entry["inputs"];
  for (const auto& [name, ignored] : inputs.object().items()) {
    if (!name.ends_with(rows_suffix))
      problem.inputs[name] = read_input(manifest_->folder / id, inputs, name);
  }
  return problem;
}

void Folder::answer(const Kernel& kernel, const Path& outputs) const {
  for (const std::string& id : ids_) {
    const Tensor output = kernel(read(id));
    require_sound(output, printable(id) + ": the output");
    make_folder(outputs / id);
    write_safetensors(outputs / id / "output.safetensors", {{"output", &output}});
  }
}

std::vector<Result> Folder::check(const Path& outputs, const Progress& progress) const {
  return check_with({}, outputs, progress);
}

std::vector<Result> Folder::check_with(const Profile& profile, const Path& outputs,
                                       const Progress& progress) const {
  std::vector<Result> results;
  for (const std::string& id : ids_) {
    if (progress) progress(id, std::ssize(results), std::ssize(ids_));
    results.push_back(check_case(read(id), outputs / id, profile));
  }
  agree_on_ties(results);
  return results;
}

}  // namespace step5::vectors
