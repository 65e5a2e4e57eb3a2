#include "conformance/text/speed.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>

#include "conformance/text/judge.hpp"
#include "ref_cpu/text/reply_parser.hpp"
#include "ref_cpu/text/tokenizer.hpp"

namespace step5::text {
namespace {

constexpr std::size_t chunk_bytes = 4;  // about a token

Throughput measure(std::string_view task, std::string_view text, const std::function<void()>& run) {
  const std::clock_t start = std::clock();
  run();
  const auto ticks = static_cast<double>(std::max<std::clock_t>(std::clock() - start, 1));
  const double megabytes = static_cast<double>(text.size()) / 1e6;
  return {fmt::format("{}, {:.0f} MB", task, megabytes), megabytes * CLOCKS_PER_SEC / ticks};
}

/// The prompts and the short tokenizer cases, repeated.
std::string mixed_text(Index bytes) {
  std::string sample;
  for (const auto& [suite, key] : {std::pair{Suite::frame, "expect"}, {Suite::tokenize, "text"}}) {
    for (const JsonLine& line : read_json_lines(bundled_cases(suite), "the suite")) {
      const std::string text = line.field()[key].string();
      if (suite == Suite::frame || text.size() < 100) sample += text;
    }
  }
  std::string text;
  while (std::ssize(text) < bytes) text += sample;
  return text;
}

/// Streams `text` through the parser as the value of an argument, which is held to its end.
void stream_as_value(std::string_view text) {
  ReplyParser parser({});
  parser.feed("</think><tool_call><function=f><parameter=k>");
  for (std::size_t at = 0; at < text.size(); at += chunk_bytes) {
    parser.feed(text.substr(at, chunk_bytes));
  }
  parser.feed("</parameter></function></tool_call>");
}

}  // namespace

std::vector<Throughput> measure_speed(const std::string& tokenizer_name, Index bytes) {
  const Tokenizer tokenizer(open_tokenizer(tokenizer_name).spec());
  const std::string mixed = mixed_text(bytes);
  std::vector results{measure("encode mixed text", mixed, [&] { tokenizer.encode(mixed); })};
  for (const char repeated : {'a', ' ', '<'}) {
    for (const Index size : {bytes / 10, bytes}) {
      const std::string run(size, repeated);
      results.push_back(measure(fmt::format("encode a run of '{}'", repeated), run,
                                [&] { tokenizer.encode(run); }));
      results.push_back(measure(fmt::format("parse a run of '{}'", repeated), run,
                                [&] { stream_as_value(run); }));
    }
  }
  return results;
}

}  // namespace step5::text
