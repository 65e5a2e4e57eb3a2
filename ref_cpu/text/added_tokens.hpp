#pragma once

#include <map>

#include "ref_cpu/text/tokenizer_spec.hpp"

namespace step5::text {

/// An added token, or the ordinary text between two.
struct Segment {
  std::string_view text;
  std::optional<Token> added;
};

/// Finds added tokens in text: the leftmost first, and the longest of those that start there.
class AddedTokens {
 public:
  explicit AddedTokens(const std::vector<AddedToken>& tokens);

  std::vector<Segment> cut(std::string_view text) const;

 private:
  class Trie {
   public:
    void insert(const AddedToken& token);
    void cut(std::string_view text, std::vector<Segment>& segments) const;

   private:
    struct Node {
      std::map<char, std::size_t> children;
      std::optional<Token> id;
    };

    Segment longest_prefix(std::string_view text) const;

    std::vector<Node> nodes_{1};
    bool starts_a_token_[256] = {};
  };

  Trie verbatim_;
  Trie normalized_;
};

}  // namespace step5::text
