#include "golden/import/torch_file.hpp"

#include <zip.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "golden/import/pickle.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"

namespace step5::dumps {
namespace {

class ZipArchive {
 public:
  explicit ZipArchive(const Path& path)
      : path_(path), archive_(zip_open(path.c_str(), ZIP_RDONLY, nullptr), zip_discard) {
    if (!archive_ || zip_get_num_entries(archive_.get(), 0) < 1)
      fail("is no whole zip archive, as PyTorch has written since 1.6");
  }

  /// All entries are in one folder, which is named after the file as it was first saved.
  std::string folder() const {
    const char* name = zip_get_name(archive_.get(), 0, ZIP_FL_ENC_RAW);
    const std::string first = name != nullptr ? name : "";
    return first.substr(0, first.find('/') + 1);
  }

  std::string read(const std::string& entry) const {
    zip_stat_t status;
    const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(
        zip_fopen(archive_.get(), entry.c_str(), ZIP_FL_ENC_RAW), zip_fclose);
    if (!file || zip_stat(archive_.get(), entry.c_str(), ZIP_FL_ENC_RAW, &status) != 0)
      fail("lacks " + printable(entry));
    if (status.size > std::filesystem::file_size(path_)) fail("is compressed");
    std::string bytes(status.size, '\0');
    char beyond = 0;  // the checksum is verified on reading past the end
    if (zip_fread(file.get(), bytes.data(), bytes.size()) != std::ssize(bytes) ||
        zip_fread(file.get(), &beyond, 1) != 0)
      fail("is damaged in " + printable(entry));
    return bytes;
  }

 private:
  [[noreturn]] void fail(std::string_view what) const {
    throw InputError("{}: {}, expected what torch.save writes", path_.string(), what);
  }

  const Path& path_;
  std::unique_ptr<zip_t, decltype(&zip_discard)> archive_;
};

/// By the name of a storage's class, or for the newer types by their own.
const std::map<std::string, DType> torch_types{
    {"torch DoubleStorage", DType::f64},  {"torch FloatStorage", DType::f32},
    {"torch HalfStorage", DType::f16},    {"torch BFloat16Storage", DType::bf16},
    {"torch float8_e4m3fn", DType::e4m3}, {"torch float8_e5m2", DType::e5m2},
    {"torch LongStorage", DType::i64},    {"torch IntStorage", DType::i32},
    {"torch ShortStorage", DType::i16},   {"torch CharStorage", DType::i8},
    {"torch uint64", DType::u64},         {"torch uint32", DType::u32},
    {"torch uint16", DType::u16},         {"torch ByteStorage", DType::u8},
    {"torch BoolStorage", DType::boolean}};

class TensorFinder {
 public:
  TensorFinder(const Pickle& pickle, const Path& path, std::string folder)
      : pickle_(pickle), path_(path), folder_(std::move(folder)) {}

  std::map<std::string, TorchFile::View> find() {
    visit(pickle_.values[pickle_.root], "", 0);
    return std::move(found_);
  }

 private:
  using Kind = PickledValue::Kind;

  [[noreturn]] void fail(std::string_view what) const {
    throw InputError("{}: {}, expected what torch.save writes", path_.string(), what);
  }

  const PickledValue& item(const PickledValue& parent, Index place) const {
    if (place >= std::ssize(parent.items)) fail("describes a tensor in too few values");
    return pickle_.values[parent.items[place]];
  }

  /// A pickle can hold itself, or one value many times over.
  void visit(const PickledValue& value, const std::string& name, Index depth) {
    if (depth > limits::json_depth || ++visits_ > most_pickled_values ||
        name.size() > most_pickled_name_bytes)
      fail("nests its values too deeply, or repeats them too often");
    const auto visit_under = [&](const std::string& key, const PickledValue& inner) {
      visit(inner, name.empty() ? key : name + "." + key, depth + 1);
    };
    const std::string called = value.kind == Kind::call ? item(value, 0).text : "";
    if (called.starts_with("torch._utils _rebuild_tensor_v")) return add(item(value, 1), name);
    if (called.starts_with("torch._utils _rebuild_parameter"))
      return visit(item(item(value, 1), 0), name, depth + 1);
    const Index count = std::ssize(value.items);
    for (Index i = 0; value.kind == Kind::list && i < count; ++i)
      visit_under(std::to_string(i), item(value, i));
    if (value.kind != Kind::dict && !called.starts_with("collections ")) return;
    for (Index i = value.kind == Kind::dict ? 0 : 2; i + 1 < count; i += 2) {
      const PickledValue& key = item(value, i);
      visit_under(key.kind == Kind::integer ? std::to_string(key.number) : key.text,
                  item(value, i + 1));
    }
  }

  Index size_in(const PickledValue& value) const {
    if (value.kind != Kind::integer || value.number < 0 || value.number > limits::elements)
      fail("has a tensor with an impossible size, stride or offset");
    return value.number;
  }

  Shape sizes_in(const PickledValue& list) const {
    if (std::ssize(list.items) > limits::axes) fail("has a tensor with too many axes");
    Shape sizes;
    for (const Index place : list.items) sizes.push_back(size_in(pickle_.values[place]));
    return sizes;
  }

  /// The arguments are the storage, the offset, the shape and the strides; the seventh may be the
  /// type. A storage is ("storage", its class, its key, …).
  void add(const PickledValue& arguments, const std::string& name) {
    const PickledValue& storage = item(item(arguments, 0), 0);
    const bool names_type = arguments.items.size() > 6 && item(arguments, 6).kind == Kind::global;
    const auto type = torch_types.find((names_type ? item(arguments, 6) : item(storage, 1)).text);
    if (type == torch_types.end()) return;  // such as complex numbers, which no tap holds
    TorchFile::View view{
        {name.empty() ? "tensor" : name, type->second, sizes_in(item(arguments, 2))},
        folder_ + "data/" + item(storage, 2).text.substr(0, most_pickled_name_bytes),
        size_in(item(arguments, 1)),
        sizes_in(item(arguments, 3))};
    if (view.strides.size() != view.spec.shape.size()) fail("has a tensor with too few strides");
    if (!found_.emplace(view.spec.name, view).second)
      fail("has two tensors called " + printable(view.spec.name));
  }

  const Pickle& pickle_;
  const Path& path_;
  std::string folder_;
  std::map<std::string, TorchFile::View> found_;
  Index visits_ = 0;
};

}  // namespace

TorchFile::TorchFile(Path path) : path_(std::move(path)) {
  const ZipArchive archive(path_);
  const Pickle pickle = read_pickle(archive.read(archive.folder() + "data.pkl"), path_.string());
  tensors_ = TensorFinder(pickle, path_, archive.folder()).find();
}

std::vector<std::byte> TorchFile::read(const View& view) const {
  const std::string storage = ZipArchive(path_).read(view.entry);
  const Shape& shape = view.spec.shape;
  const Index size = size_of(view.spec.type);
  const Index stored = std::ssize(storage) / size;
  if (std::ranges::count(shape, 0) > 0) return {};
  // In floats, which cannot overflow. An expanded view has more elements than its storage.
  double elements = 1;
  auto last = static_cast<double>(view.offset);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    elements *= static_cast<double>(shape[axis]);
    last += static_cast<double>(shape[axis] - 1) * static_cast<double>(view.strides[axis]);
  }
  if (last >= static_cast<double>(stored) ||
      elements > static_cast<double>(std::max(stored, limits::count))) {
    throw InputError("{}: tensor {} is {}, expected it within its storage of {} elements",
                     path_.string(), printable(view.spec.name), view.spec.describe(), stored);
  }

  std::vector<std::byte> bytes(view.spec.bytes());
  const Index run = !shape.empty() && view.strides.back() == 1 ? shape.back() : 1;
  for (Index i = 0; i < view.spec.elements(); i += run) {
    Index at = view.offset;
    for (Index axis = std::ssize(shape) - 1, rest = i; axis >= 0; rest /= shape[axis--])
      at += rest % shape[axis] * view.strides[axis];
    std::memcpy(&bytes[i * size], &storage[at * size], run * size);
  }
  return bytes;
}

}  // namespace step5::dumps
