// tokenizer.json, and the tool calls in what the model writes.
#include "fixtures/text/bundled.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/text/json_lines.hpp"
#include "ref_cpu/text/reply_parser.hpp"
#include "ref_cpu/text/tokenizer.hpp"
#include "tools/fuzz/target.hpp"

namespace step5::fuzz {
namespace {

/// Each input is a line of JSON, and then some text.
std::pair<std::string_view, std::string_view> json_and_text(std::string_view input) {
  const std::string_view json = input.substr(0, input.find('\n'));
  return {json, input.substr(std::min(json.size() + 1, input.size()))};
}

void run_tokenizer(std::string_view input) {
  const auto [json, sample] = json_and_text(input);
  const text::TokenizerSpec spec = text::read_tokenizer_spec(json, "tokenizer.json");
  const text::Tokenizer tokenizer(spec);
  text::require_utf8(sample, {"the text"});
  std::string pieces;
  text::Splitter(spec.splits, spec.origin).split(sample, [&](auto piece) { pieces += piece; });
  promise(pieces == sample, "the pieces add up to the text");
  tokenizer.decode(tokenizer.encode(sample));

  const text::Bpe bpe(spec);
  std::vector<text::Token> scanned;
  std::vector<text::Token> ranked;
  bpe.merge_by_scanning(sample.substr(0, 300), scanned);
  bpe.merge_by_rank(sample.substr(0, 300), ranked);
  promise(scanned == ranked, "both ways to merge agree");
}

/// The synthetic tokenizer's pipeline, over the few bytes of one sample.
Seeds tokenizer_seeds() {
  const std::string sample = "\nabab  9999的\n\naaa b";
  Json file = Json::parse(text::synthetic_tokenizer().json);
  file["added_tokens"] = R"([{"id": 20, "content": "a b", "normalized": true},
                             {"id": 21, "content": "<think>", "lstrip": false}])"_json;
  file["model"]["vocab"] = R"({"a": 0, "b": 1, "9": 2, "Ġ": 3, "Ċ": 4, "ç": 5, "ļ": 6, "Ħ": 7,
      "ab": 8, "abab": 9, "99": 10, "ĠĠ": 11, "çļ": 12, "aa": 13, "aaa": 14, "ba": 15})"_json;
  file["model"]["merges"] =
      R"([["a", "b"], "aa a", "ab ab", "9 9", "Ġ Ġ", "ç ļ", "a a", "b a", "a aa"])"_json;
  Seeds seeds{file.dump() + sample};
  file["model"]["ignore_merges"] = true;
  file["post_processor"] = R"({"type": "Sequence", "processors": [{"type": "ByteLevel"}]})"_json;
  file["pre_tokenizer"]["pretokenizers"] =
      R"([{"type": "Digits", "individual_digits": true}, {"type": "ByteLevel"}])"_json;
  seeds.push_back(file.dump() + sample);
  return seeds;
}

void run_tool_calls(std::string_view input) {
  const auto [json, output] = json_and_text(input);
  const text::Value list = text::try_read_json(json).value_or(text::Value::array());
  const std::vector<text::Value> tools = text::read_tools({list, "tools"});
  const text::Reply whole = text::parse_reply(output, tools);
  text::to_json(to_value(whole));
  for (const text::ToolCall& call : whole.calls) text::frame(call);

  text::ReplyParser parser(tools);
  text::Reply streamed;
  const std::size_t chunk = 1 + output.size() % 11;
  for (std::size_t at = 0; at < output.size(); at += chunk) {
    streamed += parser.feed(output.substr(at, chunk));
  }
  streamed += parser.finish();
  promise(streamed == whole, "a reply is the same however it is cut");
}

Seeds tool_call_seeds() {
  Seeds seeds;
  for (const char* name : {"tool-calls.jsonl", "tool-calls-disputed.jsonl"}) {
    for (const text::JsonLine& line : text::read_json_lines(text::bundled_file(name), name)) {
      const text::Value tools{.kind = text::Value::Kind::array, .items = read_tools(line.field())};
      seeds.push_back(compact(to_json(tools)) + "\n" + line.field()["output"].string());
    }
  }
  return seeds;
}

}  // namespace

const Target tokenizer{run_tokenizer, tokenizer_seeds};
const Target tool_calls{run_tool_calls, tool_call_seeds};

}  // namespace step5::fuzz
