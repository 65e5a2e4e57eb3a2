#include "tools/fuzz/mutator.hpp"

#include <cctype>
#include <charconv>
#include <cstring>

#include "ref_cpu/base/json.hpp"
#include "ref_cpu/formats/dtype.hpp"

namespace step5::fuzz {
namespace {

using Random = std::minstd_rand;

// clang-format off
constexpr std::string_view edge_numbers[] = {
    "0", "1", "-1", "2", "3", "4", "7", "8", "16", "64", "255", "4096", "65536", "262144",
    "16777216", "2147483647", "2147483648", "4294967296", "281474976710656", "9223372036854775807",
    "9223372036854775808", "-9223372036854775808", "0.5", "-0.0", "1e-46", "1e39", "1e308"};
constexpr std::string_view edge_values[] = {
    "null", "true", "false", "[]", "{}", "[0]", "[1,1]", R"("")", R"(".")", R"("..")", R"("a/")",
    R"("\u0000")", R"("\n")", R"("é")", R"("F64")", R"("F32")", R"("F16")", R"("BF16")",
    R"("F8_E4M3")", R"("F8_E5M2")", R"("I64")", R"("I32")", R"("I8")", R"("U64")", R"("U8")"};
// clang-format on

constexpr std::size_t length_bytes = sizeof(std::uint64_t);
constexpr std::size_t most_data_bytes = 1 << 14;

template <class List>
auto any_of(const List& list, Random& random) {
  return list[random() % std::size(list)];
}

/// The keys and values, as far as the text can be read as JSON.
std::vector<std::string_view> values_in(std::string_view text) {
  std::vector<std::string_view> values;
  std::vector<std::size_t> open;
  for (std::size_t at = 0; at < text.size(); ++at) {
    std::size_t start = at;
    if (text[at] == '[' || text[at] == '{') {
      open.push_back(at);
      continue;
    }
    if ((text[at] == ']' || text[at] == '}') && !open.empty()) {
      start = open.back();
      open.pop_back();
    } else if (text[at] == '"') {
      while (++at < text.size() && text[at] != '"') at += text[at] == '\\' ? 1 : 0;
    } else if (text[at] == '-' || std::isalnum(static_cast<unsigned char>(text[at])) != 0) {
      at = std::min(text.find_first_of(",]} \n", at), text.size()) - 1;
    } else {
      continue;
    }
    values.push_back(text.substr(start, at + 1 - start));
  }
  return values;
}

std::string other_number(std::string_view number, Random& random) {
  std::int32_t old = 0;
  std::from_chars(number.begin(), number.end(), old);
  const Index near[] = {Index{old} - 1, Index{old} + 1, Index{old} * 2, old / 2};
  return random() % 2 == 0 ? std::to_string(any_of(near, random))
                           : std::string(any_of(edge_numbers, random));
}

void edit_a_value(std::string& text, Random& random) {
  const std::vector<std::string_view> values = values_in(text);
  if (values.empty()) return;
  const std::string_view old = any_of(values, random);
  const std::size_t start = old.data() - text.data();
  const std::size_t end = start + old.size();
  const bool is_key = std::string_view(text).substr(end).starts_with(':');
  const bool is_number = std::isdigit(static_cast<unsigned char>(old.front())) != 0;

  std::string edited(any_of(values, random));
  const auto choice = random() % 8;
  if (is_key) {  // it takes another's name, or one that hides it
    if (!edited.starts_with('"') || choice < 4) edited = "\"_" + std::string(old.substr(1));
  } else if (choice == 0 || (!is_number && choice > 4)) {
    edited = any_of(edge_values, random);
  } else if (choice == 1) {
    edited = std::string(old) + "," + (random() % 2 == 0 ? std::string(old) : edited);
  } else if (choice == 2 && start > 0 && text[start - 1] == ',') {
    text.erase(start - 1, old.size() + 1);
    return;
  } else if (is_number) {
    edited = other_number(old, random);
  }
  text.replace(start, old.size(), edited);
}

/// Gives each tensor as many bytes as its type and shape now ask for, by repeating its old ones.
void refit(std::string& header, std::string& data) {
  try {
    Json tensors = Json::parse(header);
    std::string fitted;
    for (Json& tensor : tensors) {
      if (!tensor.contains("shape")) continue;
      std::size_t bytes =
          size_of(dtype_named(tensor.at("dtype").get<std::string>()).value_or(DType::u8));
      const auto size_in = [](const Json& number) {
        return number.is_number_unsigned() ? number.get<std::size_t>() : 0;
      };
      for (const Json& axis : tensor.at("shape")) bytes *= size_in(axis);
      if (bytes > most_data_bytes) return;
      const std::size_t begin = std::min(size_in(tensor.at("data_offsets").at(0)), data.size());
      const std::string old = data.substr(begin, size_in(tensor.at("data_offsets").at(1)) - begin);
      tensor["data_offsets"] = {fitted.size(), fitted.size() + bytes};
      for (std::size_t i = 0; i < bytes; ++i) fitted += old.empty() ? '\0' : old[i % old.size()];
    }
    header = tensors.dump();
    data = fitted;
  } catch (const Json::exception&) {  // the edit stands as it is
  }
}

}  // namespace

std::string mutate(const std::string& input, Random& random) {
  std::uint64_t length = 0;
  if (input.size() > length_bytes) std::memcpy(&length, input.data(), length_bytes);
  const bool is_safetensors = length > 0 && length <= input.size() - length_bytes;
  std::string text = is_safetensors ? input.substr(length_bytes, length) : input;
  do edit_a_value(text, random);
  while (random() % 3 == 0);
  if (!is_safetensors) return text;

  std::string data = input.substr(length_bytes + length);
  if (random() % 4 != 0) refit(text, data);
  length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), length_bytes) + text + data;
}

}  // namespace step5::fuzz
