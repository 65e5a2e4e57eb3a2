#include "golden/token_file.hpp"

#include <utf8.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "golden/import/npy.hpp"
#include "golden/trace_files.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/base/mistaken_file.hpp"

namespace step5 {
namespace {

void check_count(Index ids, Index most, const std::string& origin) {
  if (ids <= most) return;
  throw InputError("{}: is too long, expected at most {} tokens", origin, most);
}

std::vector<Index> parse_npy(std::span<const std::byte> file, Index most,
                             const std::string& origin) {
  const NpyArray array(file, origin);
  const TensorSpec spec = array.tensor().spec;
  if (is_float(spec.type))
    throw InputError("{}: is {}, expected integers", origin, spec.describe());
  if (std::ranges::count_if(spec.shape, [](Index axis) { return axis != 1; }) > 1) {
    throw InputError("{}: holds a batch, expected one row", origin);
  }
  check_count(spec.elements(), most, origin);
  return array.tensor().integers();
}

/// Drops a byte order mark, and narrows the UTF-16 that PowerShell's redirection writes.
std::string as_plain_text(std::string text, const Path& path) {
  if (utf8::starts_with_bom(text)) return text.substr(3);
  const bool is_big_endian = text.starts_with("\xFE\xFF");
  if (!is_big_endian && !text.starts_with("\xFF\xFE")) return text;
  std::u16string units;
  for (std::size_t at = 2; at < text.size(); at += 2) {
    char16_t unit = static_cast<unsigned char>(text[at]);
    if (at + 1 < text.size()) {
      const char16_t second = static_cast<unsigned char>(text[at + 1]);
      unit = is_big_endian ? unit << 8 | second : second << 8 | unit;
    }
    if (unit != 0) units += unit;  // ids in UTF-32 differ by these alone
  }
  try {
    return utf8::utf16to8(units);
  } catch (const utf8::exception&) {
    throw InputError("{}: has half a surrogate pair, expected valid UTF-16", path.string());
  }
}

/// What a tokenizer or a server's endpoint gives, such as {"input_ids": […], "attention_mask": …}.
std::vector<Index> parse_id_object(std::string_view text, const std::string& origin) {
  const Json json = parse_json_object(text, origin);
  const JsonField top(json, origin);
  std::vector<JsonField> lists;
  for (const char* key : {"ids", "input_ids", "tokens", "token_ids"}) {
    if (top.has(key)) lists.push_back(top[key]);
  }
  if (lists.size() != 1) top.fail("exactly one of the keys ids, input_ids, tokens and token_ids");
  const bool is_batch_of_one = lists[0].list_size() == 1 && lists[0].value()[0].is_array();
  const JsonField list = is_batch_of_one ? lists[0][0] : lists[0];
  std::vector<Index> ids(list.list_size());
  for (Index i = 0; i < std::ssize(ids); ++i) ids[i] = list[i].integer(0, INT32_MAX);
  return ids;
}

std::vector<Index> parse_text(std::string_view text, Index most, const std::string& origin) {
  constexpr std::string_view separators = " \t\r\n,;[]\"";
  const std::size_t list_end = text.find(']');
  if (std::ranges::count(text, '[') != std::ranges::count(text, ']') ||
      text.find_first_of("0123456789", list_end) != text.npos) {
    throw InputError("{}: has an unclosed list or several lists, expected one sequence", origin);
  }
  std::vector<Index> ids;
  std::size_t previous_end = 0;
  const bool has_other_separator =
      text.find(", ") != text.npos || text.find(';') != text.npos || text.find("\",") != text.npos;
  for (std::size_t at = text.find_first_not_of(separators); at != text.npos;) {
    const std::string_view gap = text.substr(previous_end, at - previous_end);
    const std::string_view word = text.substr(at, text.find_first_of(separators, at) - at);
    const auto fail = [&](std::string_view problem) {
      throw InputError("{}: line {} has {}", origin,
                       1 + std::ranges::count(text.substr(0, at), '\n'), problem);
    };
    double id = 0;  // numpy.savetxt writes 1.176500e+05
    const auto [end, error] = std::from_chars(word.begin(), word.end(), id);
    if (error != std::errc() || end != word.end() || id != std::floor(id) || std::abs(id) > 1e15) {
      fail(fmt::format("\"{}\", expected a token id", printable(word.substr(0, 30))));
    }
    if (std::ranges::count(gap, ',') > (ids.empty() ? 0 : 1))
      fail("an empty cell, expected a token id");
    if (gap == "," && word.size() == 3 && has_other_separator) {
      fail(fmt::format("\",{}\" among other separators, expected ids without thousands commas",
                       word));
    }
    check_count(std::ssize(ids) + 1, most, origin);
    ids.push_back(static_cast<Index>(id));
    previous_end = at + word.size();
    at = text.find_first_not_of(separators, previous_end);
  }
  return ids;
}

std::vector<Index> read_ids_up_to(Index most, const Path& path) {
  if (path.extension() == ".safetensors" || std::filesystem::is_directory(path)) {
    return TraceFiles(path).tokens();
  }
  std::string file = read_file(path);
  if (const auto bytes = std::as_bytes(std::span(file)); is_npy(bytes))
    return parse_npy(bytes, most, path.string());
  const std::string text = as_plain_text(std::move(file), path);
  refuse_mistaken_file(text, path.string(), "token ids as JSON, text or .npy");
  const bool is_object =
      text.find('{') != text.npos && text.find('{') == text.find_first_not_of(" \t\r\n");
  return is_object ? parse_id_object(text, path.string()) : parse_text(text, most, path.string());
}

}  // namespace

std::vector<Index> read_token_file(const Path& path) { return read_ids_up_to(INT64_MAX, path); }

std::vector<Index> read_prompt_file(const Path& path) {
  return read_ids_up_to(limits::count, path);
}

}  // namespace step5
