// Reads JSON Lines: a value on each line.
#pragma once

#include <istream>

#include "ref_cpu/text/value.hpp"

namespace step5::text {

struct JsonLine {
  Value value;
  Origin origin;

  Field field() const;
};

/// Reads no further than the line it returns, so a program can converse through a pipe. Skips blank
/// lines, and accepts a byte order mark and CRLF.
class JsonLineReader {
 public:
  JsonLineReader(std::istream& input, std::string name) : input_(input), name_(std::move(name)) {}

  /// Empty at the end of the input.
  std::optional<JsonLine> next();

 private:
  std::istream& input_;
  std::string name_;
  Index line_number_ = 0;
};

std::vector<JsonLine> read_json_lines(std::string_view text, const std::string& name);

}  // namespace step5::text
