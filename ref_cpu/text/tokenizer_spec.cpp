#include "ref_cpu/text/tokenizer_spec.hpp"

#include <algorithm>
#include <unordered_map>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/text/value.hpp"

namespace step5::text {
namespace {

static_assert(largest_token == limits::token_id);

using Kind = Value::Kind;
using IdsBySpelling = std::unordered_map<std::string_view, Token>;

/// What the ByteLevel pre-tokenizer splits by, unless `use_regex` is false.
constexpr std::string_view gpt2_split =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

[[noreturn]] void refuse(const Field& component, std::string_view implemented) {
  throw InputError("{} is {}, which is not implemented; expected {}", component.place(),
                   abridge(to_json(component.value())), implemented);
}

/// Refuses each of `keys` that is set to anything but null, false, zero or "".
void require_unused(const Field& component, std::initializer_list<std::string_view> keys) {
  const Value unused[] = {Value::boolean(false), Value::integer(0), Value::real(0),
                          Value::string("")};
  for (const std::string_view key : keys) {
    if (component.has(key) && std::ranges::count(unused, component[key].value()) == 0) {
      refuse(component[key], "it to be off");
    }
  }
}

void collect_steps(const Field& stage, std::string_view list_key, std::vector<Field>& steps) {
  if (stage["type"].string() != "Sequence") return steps.push_back(stage);
  for (const Field& step : stage[list_key].list()) collect_steps(step, list_key, steps);
}

/// The steps of one stage of the pipeline, with sequences flattened.
std::vector<Field> steps_of(const Field& file, std::string_view stage, std::string_view list_key) {
  std::vector<Field> steps;
  if (file.has(stage)) collect_steps(file[stage], list_key, steps);
  return steps;
}

void check_other_stages(const Field& file) {
  require_unused(file, {"truncation", "padding", "piece_normalizer"});
  for (const Field& step : steps_of(file, "normalizer", "normalizers")) {
    refuse(step["type"], "no normalizer");
  }
  // These only move offsets or add special tokens on request, and the chat format writes its own.
  for (const Field& step : steps_of(file, "post_processor", "processors")) {
    const std::string& type = step["type"].string();
    if (type != "ByteLevel" && type != "TemplateProcessing") {
      refuse(step["type"], "ByteLevel or TemplateProcessing");
    }
  }
  for (const Field& step : steps_of(file, "decoder", "decoders")) {
    if (step["type"].string() != "ByteLevel") refuse(step["type"], "ByteLevel");
  }
}

std::string read_split(const Field& step) {
  if (step["type"].string() == "Digits") {
    return step.flag("individual_digits") ? R"(\p{N})" : R"(\p{N}+)";
  }
  if (step["type"].string() != "Split") refuse(step["type"], "Split, Digits or a last ByteLevel");
  if (step["behavior"].string() != "Isolated") refuse(step["behavior"], "Isolated");
  require_unused(step, {"invert"});
  if (!step["pattern"].has("Regex")) refuse(step["pattern"], "a Regex");
  const Field regex = step["pattern"]["Regex"];
  if (!regex.is(Kind::object)) return regex.string();
  if (regex["syntax"].string() != "oniguruma") refuse(regex["syntax"], "oniguruma");
  return regex["pattern"].string();
}

std::vector<std::string> read_splits(const Field& file) {
  const std::vector<Field> steps = steps_of(file, "pre_tokenizer", "pretokenizers");
  if (std::ssize(steps) > limits::splits) {
    file["pre_tokenizer"].fail(fmt::format("at most {} steps", limits::splits));
  }
  std::vector<std::string> splits;
  for (const Field& step : steps) {
    if (&step == &steps.back() && step["type"].string() == "ByteLevel") {
      require_unused(step, {"add_prefix_space"});
      require_unused(file["model"], {"byte_level"});
      if (!step.has("use_regex") || step.flag("use_regex")) splits.emplace_back(gpt2_split);
      return splits;
    }
    splits.push_back(read_split(step));
  }
  // Since version 2.0 of the format, the model itself turns the pieces into bytes.
  if (file["model"].flag("byte_level")) return splits;
  refuse(file["pre_tokenizer"], "one that ends with ByteLevel, or model.byte_level");
}

/// An entry with a character outside the byte alphabet, such as a marker, stands for itself.
std::string bytes_spelled_by(std::string_view spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const Character character = first_character(rest);
    const std::optional<char> byte = byte_spelled_by(character.code);
    if (!byte) return std::string(spelling);
    bytes += *byte;
    rest.remove_prefix(character.size);
  }
  return bytes;
}

IdsBySpelling read_vocabulary(const Field& vocab, std::vector<VocabularyEntry>& entries) {
  const std::vector<std::string>& spellings = vocab.object().keys;
  IdsBySpelling ids(spellings.size());
  std::vector<bool> taken(largest_token + 1);
  for (std::size_t i = 0; i < spellings.size(); ++i) {
    const auto id = static_cast<Token>(vocab.item(i).integer(0, largest_token));
    if (taken[id]) vocab.item(i).fail("an id that no other entry has");
    taken[id] = true;
    ids.emplace(spellings[i], id);
    entries.push_back({bytes_spelled_by(spellings[i]), id});
  }
  return ids;
}

/// A merge is written as "a b" or as ["a", "b"].
Merge read_merge(const Field& merge, const IdsBySpelling& ids) {
  std::string_view left;
  std::string_view right;
  if (const std::string_view both = merge.value().text; std::ranges::count(both, ' ') == 1) {
    left = both.substr(0, both.find(' '));
    right = both.substr(left.size() + 1);
  } else if (merge.is(Kind::array) && merge.value().items.size() == 2) {
    left = merge.item(0).string();
    right = merge.item(1).string();
  }
  if (left.empty() || right.empty()) merge.fail(R"(two tokens, as "a b" or ["a", "b"])");

  const auto id_of = [&](std::string_view spelling) {
    const auto found = ids.find(spelling);
    if (found == ids.end()) merge.fail(quote(abridge(spelling)) + " to be in model.vocab");
    return found->second;
  };
  return {id_of(left), id_of(right), id_of(std::string(left).append(right))};
}

std::vector<AddedToken> read_added_tokens(const Field& list, IdsBySpelling ids) {
  std::vector<bool> taken(largest_token + 1);
  for (const auto& [spelling, id] : ids) taken[id] = true;
  std::vector<AddedToken> added;
  for (const Field& token : list.list()) {
    require_unused(token, {"single_word", "lstrip", "rstrip", "control"});
    const std::string& content = token["content"].string();
    if (content.empty()) token["content"].fail("some text");
    if (std::ssize(content) > limits::added_token_bytes) {
      token["content"].fail(fmt::format("at most {} bytes", limits::added_token_bytes));
    }
    const auto id = static_cast<Token>(token["id"].integer(0, largest_token));
    const auto [known, is_new] = ids.emplace(content, id);
    if (known->second != id) token["id"].fail(fmt::format("{}, as given before", known->second));
    if (is_new && taken[id]) token["id"].fail("an id that no other token has");
    taken[id] = true;
    added.push_back({content, id, token.flag("normalized")});
  }
  return added;
}

}  // namespace

std::optional<char> byte_spelled_by(char32_t character) {
  // Printable Latin-1 spells itself. The other 68 bytes follow in order from U+0100.
  const bool printable = (character > 0x20 && character < 0x7F) ||
                         (character > 0xA0 && character < 0x100 && character != 0xAD);
  if (printable) return static_cast<char>(character);
  if (character < 0x100 || character > 0x143) return std::nullopt;
  const char32_t n = character - 0x100;
  return static_cast<char>(n <= 0x20 ? n : n < 67 ? 0x7F + (n - 0x21) : 0xAD);
}

TokenizerSpec read_tokenizer_spec(std::string_view json, const std::string& origin) {
  const Value root = read_json(json, {origin});
  const Field file(root, origin);
  const Field model = file["model"];
  if (model.has("type") && model["type"].string() != "BPE") refuse(model["type"], "BPE");
  check_other_stages(file);
  require_unused(model,
                 {"dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"});

  TokenizerSpec spec{.origin = origin, .splits = read_splits(file)};
  spec.ignore_merges = model.flag("ignore_merges");
  IdsBySpelling ids = read_vocabulary(model["vocab"], spec.vocabulary);
  for (const Field& merge : model["merges"].list()) spec.merges.push_back(read_merge(merge, ids));
  if (file.has("added_tokens"))
    spec.added = read_added_tokens(file["added_tokens"], std::move(ids));
  return spec;
}

}  // namespace step5::text
