#include "golden/import/name_pattern.hpp"

#include <algorithm>
#include <charconv>

namespace step5::dumps {

std::optional<NamePattern> NamePattern::parse(const std::string& text) {
  constexpr std::array<std::string_view, 3> names{"layer", "step", "rank"};
  NamePattern pattern;
  pattern.text_ = text;
  for (std::string_view rest = text;;) {
    const std::size_t hole = rest.find_first_of("{}*");
    Piece& piece = pattern.pieces_.emplace_back(Piece{std::string(rest.substr(0, hole))});
    if (hole == rest.npos) return pattern;
    const std::size_t end = rest[hole] == '*' ? hole : rest.find('}', hole);
    if (rest[hole] == '}' || end == rest.npos) return std::nullopt;
    if (rest[hole] == '{') {
      const std::string_view inside = rest.substr(hole + 1, end - hole - 1);
      const std::size_t sign = inside.find_first_of("+-");
      const auto* name = std::ranges::find(names, inside.substr(0, sign));
      if (name == names.end()) return std::nullopt;
      piece.placeholder = static_cast<Placeholder>(name - names.begin());
      if (sign != inside.npos) {
        std::uint16_t size = 0;
        const auto [last, error] = std::from_chars(inside.begin() + sign + 1, inside.end(), size);
        if (error != std::errc() || last != inside.end()) return std::nullopt;
        piece.shift = inside[sign] == '+' ? size : -size;
      }
    }
    rest.remove_prefix(end + 1);
  }
}

bool NamePattern::has(Placeholder placeholder) const {
  return std::ranges::count(pieces_, std::optional(placeholder), &Piece::placeholder) > 0;
}

std::optional<Numbers> NamePattern::match(std::string_view name, const Numbers& known) const {
  Tried tried;
  return match_from(0, name, known, tried);
}

std::optional<Numbers> NamePattern::match_from(std::size_t piece, std::string_view rest,
                                               Numbers numbers, Tried& tried) const {
  const auto& [literal, placeholder, shift] = pieces_[piece];
  if (!rest.starts_with(literal)) return std::nullopt;
  rest.remove_prefix(literal.size());
  if (piece + 1 == pieces_.size()) return rest.empty() ? std::optional(numbers) : std::nullopt;

  if (placeholder) {
    std::uint32_t written = 0;
    const auto [end, error] = std::from_chars(rest.begin(), rest.end(), written);
    const Index number = written - shift;
    if (error != std::errc() || number < 0 || numbers[*placeholder].value_or(number) != number)
      return std::nullopt;
    numbers[*placeholder] = number;
    return match_from(piece + 1, {end, rest.end()}, numbers, tried);
  }
  for (; tried.emplace(piece, rest.size(), numbers).second; rest.remove_prefix(1)) {
    if (const auto found = match_from(piece + 1, rest, numbers, tried)) return found;
    if (rest.empty() || rest.front() == '/') break;
  }
  return std::nullopt;
}

}  // namespace step5::dumps
