#pragma once

#include <array>
#include <unordered_map>

#include "ref_cpu/text/tokenizer_spec.hpp"

namespace step5::text {

/// Byte-pair encoding. A piece starts as one token for each byte; then the neighbouring pair of
/// lowest rank is merged, the leftmost among equals, until no pair has a rank.
class Bpe {
 public:
  explicit Bpe(const TokenizerSpec& spec);

  /// Appends the tokens of `piece`. An InputError for a byte that the vocabulary lacks.
  void encode(std::string_view piece, std::vector<Token>& ids) const;

  // Two ways to the same result, which encode() chooses between by length.
  /// The definition, in quadratic time.
  void merge_by_scanning(std::string_view piece, std::vector<Token>& ids) const;
  /// Near linear.
  void merge_by_rank(std::string_view piece, std::vector<Token>& ids) const;

 private:
  using Rank = std::uint32_t;
  static constexpr Rank no_rank = UINT32_MAX;
  static constexpr Token no_token = -1;

  struct Slot {
    Token left = no_token, right = no_token;
    Rank rank = no_rank;
    Token merged = no_token;
  };

  /// The pair's slot, or the empty one where it would be.
  std::size_t slot_index(Token left, Token right) const;
  const Slot& lookup(Token left, Token right) const { return slots_[slot_index(left, right)]; }
  Token token_of(char byte) const;

  std::string origin_;
  std::array<Token, 256> byte_tokens_{};
  std::vector<Slot> slots_;  // a hash table with linear probing, at most half full
  std::unordered_map<std::string, Token> whole_pieces_;  // empty without `ignore_merges`
};

}  // namespace step5::text
