// What a tokenizer.json says, once checked.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ref_cpu/text/markers.hpp"

namespace step5::text {

/// Far above any vocabulary, and low enough for tables indexed by id.
constexpr Token largest_token = (1 << 22) - 1;

struct AddedToken {
  std::string content;
  Token id;
  bool normalized;  ///< such tokens are looked for only between the others
};

struct Merge {
  Token left, right, merged;
};

struct VocabularyEntry {
  std::string bytes;
  Token id;
};

struct TokenizerSpec {
  std::string origin;
  std::vector<AddedToken> added;
  std::vector<std::string> splits;  ///< regular expressions, applied in order
  std::vector<VocabularyEntry> vocabulary;
  std::vector<Merge> merges;   ///< by rank
  bool ignore_merges = false;  ///< a piece that is in the vocabulary is taken whole
};

/// Reads a byte-level BPE tokenizer. Any component that would change the ids and is not implemented
/// is an InputError that names it.
TokenizerSpec read_tokenizer_spec(std::string_view json, const std::string& origin);

/// tokenizer.json spells each byte as one printable character, as GPT-2 did. Empty for a character
/// outside that alphabet.
std::optional<char> byte_spelled_by(char32_t character);

}  // namespace step5::text
