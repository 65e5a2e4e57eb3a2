// The text layer's lines of the benchmark.
#include <algorithm>
#include <cmath>
#include <ctime>

#include "conformance/certify/protocol/process.hpp"
#include "conformance/text/judge.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/text/reply_parser.hpp"
#include "ref_cpu/text/tokenizer.hpp"
#include "tools/bench/bench.hpp"
#include "tools/cli/bundled.hpp"

namespace step5::bench {
namespace {

constexpr std::size_t megabyte = 1'000'000;
constexpr const char* one_run = "MB/s, one run";

/// By CPU time.
double megabytes_per_second(const std::string& input,
                            const std::function<void(const std::string&)>& process) {
  const std::clock_t start = std::clock();
  process(input);
  const auto ticks = static_cast<double>(std::max<std::clock_t>(std::clock() - start, 1));
  return static_cast<double>(input.size()) / megabyte * CLOCKS_PER_SEC / ticks;
}

/// The prompts and the short tokenizer cases, repeated.
std::string mixed_text(std::size_t bytes) {
  using text::Suite;
  std::string sample;
  for (const auto& [suite, key] : {std::pair{Suite::frame, "expect"}, {Suite::tokenize, "text"}}) {
    for (const text::JsonLine& line : text::read_json_lines(bundled_cases(suite), "the suite")) {
      const std::string item = line.field()[key].string();
      if (suite == Suite::frame || item.size() < 100) sample += item;
    }
  }
  std::string mixed;
  while (mixed.size() < bytes) mixed += sample;
  return mixed;
}

/// Streams `value` through the parser as an argument, which is held until it ends.
text::Reply parse_as_argument(std::string_view value) {
  constexpr std::size_t chunk = 4;  // about a token
  text::ReplyParser parser({});
  parser.feed("</think><tool_call><function=f><parameter=k>");
  for (std::size_t at = 0; at < value.size(); at += chunk) parser.feed(value.substr(at, chunk));
  return parser.feed("</parameter></function></tool_call>");
}

bool parses_whole(const std::string& value) {
  const text::ToolCall call{"f", text::Value::object().add("k", text::Value::string(value))};
  return parse_as_argument(value).calls == std::vector{call};
}

/// The script compares the ids, then times both sides in turn. Other ids are an error, but a
/// library that is missing or fails leaves `alone`, with the reason.
Measurement beside_library(const text::TokenizerFile& tokenizer, const std::string& input,
                           const std::string& python, Measurement alone) {
  constexpr int ids_differ = 3;
  const ScratchFolder scratch;
  const Path& folder = scratch.path();
  if (!certify::run_to_end({python, "-c", "import tokenizers"}).exit.is_clean()) {
    alone.peer = "skipped: --python has no tokenizers";
    return alone;
  }
  write_file(folder / "tokenizer.json", tokenizer.json);
  write_file(folder / "text", input);
  const auto [exit, log] = certify::run_to_end(
      {python, bundled_path("tools/peers/hf_tokenizers.py"), "compare", folder / "text",
       "--tokenizer", folder / "tokenizer.json", "--step5",
       std::filesystem::read_symlink("/proc/self/exe"), "--json", folder / "speed.json"});
  if (exit.has_status(ids_differ)) throw EnvironmentError("tokenizers gives other ids: {}", log);
  if (!exit.is_clean()) {
    alone.peer = "skipped: tokenizers failed: " + last_line_of(log);
    return alone;
  }
  const text::Value file = text::read_json(read_file(folder / "speed.json"), {"speed.json"});
  const text::Field speeds(file, "speed.json");
  return {alone.work, "MB/s, best of 3", std::stod(speeds["step5"].value().text),
          "Hugging Face tokenizers " + speeds["version"].string(),
          std::stod(speeds["tokenizers"].value().text)};
}

}  // namespace

std::vector<Measurement> text_layer(const std::string& tokenizer_name, const std::string& python) {
  const text::TokenizerFile file = text::open_tokenizer(tokenizer_name);
  const text::Tokenizer tokenizer(file.spec());
  const auto encode = [&](const std::string& input) { tokenizer.encode(input); };
  const auto decodes_back = [&](const std::string& input) {
    return tokenizer.decode(tokenizer.encode(input)) == input;
  };

  const std::string mixed = mixed_text(2 * megabyte);
  if (!decodes_back(mixed)) throw EnvironmentError("encoding the mixed text changed it");
  std::vector results{beside_library(
      file, mixed, python,
      {"encode 2 MB of mixed text", one_run, megabytes_per_second(mixed, encode), "", NAN})};

  // Equal rates at both lengths mean linear time.
  const auto add_run = [&](std::string_view verb, char repeated, const auto& process,
                           const auto& keeps) {
    const std::string work = fmt::format("{} 10 MB of '{}'", verb, repeated);
    const std::string shorter(megabyte, repeated);
    if (!keeps(shorter)) throw EnvironmentError("{}: the text was changed", work);
    results.push_back({work, one_run,
                       megabytes_per_second(std::string(10 * megabyte, repeated), process),
                       "itself on 1 MB", megabytes_per_second(shorter, process)});
  };
  for (const char repeated : {'a', ' ', '<'}) add_run("encode", repeated, encode, decodes_back);
  for (const char repeated : {'a', ' ', '<'})
    add_run("parse", repeated, parse_as_argument, parses_whole);
  return results;
}

}  // namespace step5::bench
