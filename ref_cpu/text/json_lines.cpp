#include "ref_cpu/text/json_lines.hpp"

#include <array>
#include <sstream>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"

namespace step5::text {

namespace {

/// Like std::getline, within the limit.
bool read_line(std::istream& input, std::string& line, const Origin& origin) {
  line.clear();
  std::array<char, 4096 + 1> part;  // and a NUL
  for (;; input.clear()) {
    const bool goes_on = !input.getline(part.data(), part.size());  // it fails when `part` is full
    if (input.bad() || input.gcount() == 0) return false;
    const Index count = input.gcount() - (goes_on || input.eof() ? 0 : 1);
    if (std::ssize(line) + count > limits::line_bytes) {
      throw InputError("{}: line {} is too long, expected at most {} bytes", origin.name,
                       origin.first_line, limits::line_bytes);
    }
    line.append(part.data(), count);
    if (!goes_on) return true;
  }
}

}  // namespace

Field JsonLine::field() const {
  return {value, fmt::format("{}: line {}", origin.name, origin.first_line)};
}

std::optional<JsonLine> JsonLineReader::next() {
  for (std::string line; read_line(input_, line, {name_, line_number_ + 1});) {
    const Origin origin{name_, ++line_number_};
    const std::size_t start = line.starts_with("\uFEFF") ? 3 : 0;
    if (line.find_first_not_of(" \t\r", start) == line.npos) continue;
    return JsonLine{read_json(line, origin), origin};
  }
  if (input_.bad()) throw InputError("{}: cannot read line {}", name_, line_number_ + 1);
  return std::nullopt;
}

std::vector<JsonLine> read_json_lines(std::string_view text, const std::string& name) {
  std::istringstream input{std::string(text)};
  JsonLineReader reader(input, name);
  std::vector<JsonLine> lines;
  while (std::optional<JsonLine> line = reader.next()) lines.push_back(std::move(*line));
  return lines;
}

}  // namespace step5::text
