#pragma once

#include <span>

#include "ref_cpu/text/added_tokens.hpp"
#include "ref_cpu/text/bpe.hpp"
#include "ref_cpu/text/splitter.hpp"
#include "ref_cpu/text/value.hpp"

namespace step5::text {

/// A byte-level BPE tokenizer. Threads may share one.
class Tokenizer {
 public:
  explicit Tokenizer(const TokenizerSpec& spec);

  /// Adds no token of its own: a framed prompt already starts with BOS. Text that is not UTF-8 is
  /// an InputError.
  std::vector<Token> encode(std::string_view text, const Origin& origin = {"the text"}) const;
  /// Bytes that do not add up to a character become U+FFFD. To decode token by token, push each
  /// one's bytes_of() into a Utf8Stream.
  std::string decode(std::span<const Token> ids) const;
  /// Empty for an id that the tokenizer does not define.
  std::string_view bytes_of(Token id) const;

  /// The first of Step-5's markers that does not encode to its id.
  std::optional<Marker> misplaced_marker() const;

 private:
  AddedTokens added_;
  Splitter splitter_;
  Bpe bpe_;
  std::vector<std::string> bytes_;  // by id
};

Value to_value(std::span<const Token> ids);
std::vector<Token> read_ids(const Field& list);

}  // namespace step5::text
