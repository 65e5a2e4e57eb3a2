#include "ref_cpu/checkpoint/gguf.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"

namespace step5 {
namespace {

constexpr std::uint32_t gguf_magic = 0x46554747;
constexpr std::uint32_t gguf_u32 = 4;
constexpr std::uint32_t gguf_string = 8;
constexpr std::uint32_t gguf_array = 9;
/// By the type of a value; 0 for a string and an array.
constexpr std::array<Index, 13> gguf_value_bytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

class GgufHeader {
 public:
  GgufHeader(std::span<const std::byte> bytes, const Path& path) : bytes_(bytes), path_(path) {}

  std::map<std::string, GgufTensor> read() {
    if (take<std::uint32_t>() != gguf_magic) fail("does not begin with GGUF");
    if (const auto version = take<std::uint32_t>(); version != 2 && version != 3)
      fail(fmt::format("has version {}, and not 2 or 3", version));
    const Index tensor_count = count(limits::object_keys);
    const Index alignment = read_alignment(count(limits::object_keys));

    std::map<std::string, GgufTensor> tensors;
    std::map<std::string, Index> offsets;
    for (Index i = 0; i < tensor_count; ++i) {
      const std::string name(text());
      if (!tensors.emplace(name, read_tensor(name)).second) fail("repeats " + printable(name));
      offsets[name] = count(std::ssize(bytes_));
    }
    const Index start = ceil_div(at_, alignment) * alignment;
    for (auto& [name, tensor] : tensors) {
      const Index blocks = TensorSpec{.shape = tensor.shape}.elements() / tensor.type->block;
      if (start + offsets[name] + blocks * tensor.type->bytes > std::ssize(bytes_))
        fail("ends inside tensor " + printable(name));
      tensor.data = bytes_.data() + start + offsets[name];
    }
    return tensors;
  }

 private:
  [[noreturn]] void fail(std::string_view what) const {
    throw InputError("{}: {}, expected a whole GGUF file", path_.string(), what);
  }

  const std::byte* skip(Index bytes) {
    if (bytes > std::ssize(bytes_) - at_) fail("ends inside its header");
    return bytes_.data() + std::exchange(at_, at_ + bytes);
  }

  template <class Number>
  Number take() {
    Number value;
    std::memcpy(&value, skip(sizeof value), sizeof value);
    return value;
  }

  Index count(Index most) {
    const auto value = take<std::uint64_t>();
    if (value > static_cast<std::uint64_t>(most))
      fail(fmt::format("has a size of {}, where at most {} is possible", value, most));
    return static_cast<Index>(value);
  }

  std::string_view text() {
    const Index size = count(std::ssize(bytes_));
    return {reinterpret_cast<const char*>(skip(size)), static_cast<std::size_t>(size)};
  }

  void skip_values(std::uint32_t type, Index values) {
    if (type >= gguf_value_bytes.size() || type == gguf_array)
      fail(fmt::format("has a value of the type {}", type));
    skip(values * gguf_value_bytes[type]);
    for (Index i = 0; type == gguf_string && i < values; ++i) text();
  }

  /// The model is described by its config.json, so the other settings are passed over.
  Index read_alignment(Index settings) {
    std::uint32_t alignment = 32;
    for (Index i = 0; i < settings; ++i) {
      const std::string_view key = text();
      const auto type = take<std::uint32_t>();
      if (key == "general.alignment" && type == gguf_u32) {
        alignment = take<std::uint32_t>();
      } else if (type == gguf_array) {
        const auto element_type = take<std::uint32_t>();
        skip_values(element_type, count(std::ssize(bytes_)));
      } else {
        skip_values(type, 1);
      }
    }
    if (!std::has_single_bit(alignment)) fail(fmt::format("has the alignment {}", alignment));
    return alignment;
  }

  GgufTensor read_tensor(const std::string& name) {
    const auto axes = take<std::uint32_t>();
    if (axes < 1 || axes > 4) fail(fmt::format("has {} axes in {}", axes, printable(name)));
    GgufTensor tensor{Shape(axes)};
    Index elements = 1;
    for (Index& length : tensor.shape) {
      length = count(limits::elements / elements);
      elements *= std::max<Index>(length, 1);
    }
    std::ranges::reverse(tensor.shape);
    const auto id = take<std::uint32_t>();
    const auto type = std::ranges::find(ggml_types(), id, &GgmlType::id);
    if (type == ggml_types().end()) {
      throw InputError(
          "{}: tensor {} has the ggml type {}, expected a float, Q4_0 to Q8_0, a "
          "K-quant or IQ4_NL; step5-gguf-overlay converts the others",
          path_.string(), printable(name), id);
    }
    if (tensor.shape.back() % type->block != 0) fail("has a partial block in " + printable(name));
    tensor.type = &*type;
    return tensor;
  }

  std::span<const std::byte> bytes_;
  const Path& path_;
  Index at_ = 0;
};

}  // namespace

Matrix GgufTensor::read(Index first_row, Index rows) const {
  const Index columns = shape.back();
  const std::byte* first = data + first_row * columns / type->block * type->bytes;
  for (const DType plain : {DType::f32, DType::f16, DType::bf16}) {
    if (type->name == name_of(plain)) return {plain, rows, columns, first};
  }
  const auto values = std::make_shared<std::vector<float>>(rows * columns);
  type->decode(first, *values);
  return {DType::f32, rows, columns, reinterpret_cast<const std::byte*>(values->data()), values};
}

GgufFile::GgufFile(const Path& path)
    : file_(path), tensors_(GgufHeader(file_.bytes(), path).read()) {}

std::vector<Path> gguf_files_in(const Path& path) {
  std::vector<Path> files{path};
  if (std::filesystem::is_directory(path))
    files.assign(std::filesystem::directory_iterator(path), {});
  std::erase_if(files, [](const Path& file) {
    return file.extension() != ".gguf" || file.filename().string().starts_with('.');
  });
  std::ranges::sort(files);
  return files;
}

std::optional<std::string> gguf_name(const std::string& tensor) {
  static const std::map<std::string, std::string> names{
      {"model.embed_tokens.weight", "token_embd.weight"},
      {"model.norm.weight", "output_norm.weight"},
      {"lm_head.weight", "output.weight"},
      {"input_layernorm.weight", "attn_norm.weight"},
      {"self_attn.q_proj.weight", "attn_q.weight"},
      {"self_attn.k_proj.weight", "attn_k.weight"},
      {"self_attn.v_proj.weight", "attn_v.weight"},
      {"self_attn.g_proj.weight", "attn_gate.weight"},
      {"self_attn.o_proj.weight", "attn_output.weight"},
      {"self_attn.q_norm.weight", "attn_q_norm.weight"},
      {"self_attn.k_norm.weight", "attn_k_norm.weight"},
      {"post_attention_layernorm.weight", "ffn_norm.weight"},
      {"mlp.gate_proj.weight", "ffn_gate.weight"},
      {"mlp.up_proj.weight", "ffn_up.weight"},
      {"mlp.down_proj.weight", "ffn_down.weight"},
      {"share_expert.gate_proj.weight", "ffn_gate_shexp.weight"},
      {"share_expert.up_proj.weight", "ffn_up_shexp.weight"},
      {"share_expert.down_proj.weight", "ffn_down_shexp.weight"},
      {"moe.gate_proj.weight", "ffn_gate_exps.weight"},
      {"moe.up_proj.weight", "ffn_up_exps.weight"},
      {"moe.down_proj.weight", "ffn_down_exps.weight"},
      {"moe.gate.weight", "ffn_gate_inp.weight"},
      {"moe.router_bias", "exp_probs_b.bias"}};
  constexpr std::string_view layers = "model.layers.";
  const std::size_t inner = tensor.starts_with(layers) ? tensor.find('.', layers.size()) + 1 : 0;
  const auto found = names.find(tensor.substr(inner));
  if (found == names.end()) return {};
  if (inner == 0) return found->second;
  return "blk." + tensor.substr(layers.size(), inner - layers.size()) + found->second;
}

}  // namespace step5
