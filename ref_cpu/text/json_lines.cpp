#include "ref_cpu/text/json_lines.hpp"

#include <sstream>

#include "ref_cpu/base/error.hpp"

namespace step5::text {

Field JsonLine::field() const {
  return {value, fmt::format("{}: line {}", origin.name, origin.first_line)};
}

std::optional<JsonLine> JsonLineReader::next() {
  for (std::string line; std::getline(input_, line);) {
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
