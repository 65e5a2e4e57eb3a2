// Names of files and tensors with holes in them, such as "rank{rank}/l_out-{layer}.bin".
#pragma once

#include <array>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "ref_cpu/base/index.hpp"

namespace step5::dumps {

enum Placeholder { layer_number, step_number, rank_number };

/// What each placeholder stands for.
using Numbers = std::array<std::optional<Index>, 3>;

/// {layer}, {step} and {rank} each match a whole number, with or without leading zeros.
/// {layer+1} matches one more than the layer. * matches any text without a slash.
class NamePattern {
 public:
  /// Empty if the text has braces around anything else.
  static std::optional<NamePattern> parse(const std::string& text);

  const std::string& text() const { return text_; }
  bool has(Placeholder placeholder) const;
  /// `known` with the numbers that the name adds. Empty if it does not match, or contradicts them.
  std::optional<Numbers> match(std::string_view name, const Numbers& known = {}) const;

 private:
  /// Literal text, then a placeholder or a star; the last has neither.
  struct Piece {
    std::string literal;
    std::optional<Placeholder> placeholder;
    Index shift = 0;
  };

  /// A star, how much of the name is left after it, and the numbers so far. Several stars reach
  /// such a place in very many ways, so each is tried once.
  using Tried = std::set<std::tuple<std::size_t, std::size_t, Numbers>>;

  std::optional<Numbers> match_from(std::size_t piece, std::string_view rest, Numbers numbers,
                                    Tried& tried) const;

  std::string text_;
  std::vector<Piece> pieces_;
};

}  // namespace step5::dumps
