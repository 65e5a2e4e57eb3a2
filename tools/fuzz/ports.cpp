// What a port sends back: its reply, its answers to the text suites, and a server's completion.
#include "conformance/certify/protocol/job.hpp"
#include "conformance/certify/server/completion.hpp"
#include "conformance/text/answers.hpp"
#include "conformance/text/judge.hpp"
#include "tools/fuzz/target.hpp"

namespace step5::fuzz {
namespace {

void run_reply(std::string_view input) {
  const certify::Reply reply = certify::parse_reply(input, "reply.json");
  const std::string text = reply_text(reply);
  promise(reply_text(certify::parse_reply(text, "reply.json")) == text, "a reply can be read back");
  text::abridge(reply.reason, 10);
}

Seeds reply_seeds() {
  return {
      R"({"id":"01-a","status":"done","versions":{"port":"1.2","cuda":12},"more":true})",
      R"({"id":"02-b","status":"done","not_honoured":["prefix"],"weights":"own/weights.safetensors"})",
      R"({"id":"03-c","status":"unsupported","reason":"no FP8 — only BF16"})",
      R"({"id":"04-d","status":"failed","reason":null,"more":false})"};
}

void run_completion(std::string_view input) {
  for (const certify::Prediction& token : certify::parse_completion(input, 2))
    promise(token.log_probabilities.size() == 2, "a distribution is whole");
}

Seeds completion_seeds() {
  return {compact_file("tools/tests/samples/completion-llama-cpp.json"),
          compact_file("tools/tests/samples/completion-vllm.json")};
}

/// Two short cases that are not alike.
template <text::Suite suite>
const std::vector<text::JsonLine>& few_cases() {
  static const std::vector<text::JsonLine> cases = [] {
    const auto all = text::read_json_lines(bundled_cases(suite), "the suite");
    return std::vector{all[3], all[suite == text::Suite::parse ? all.size() - 1 : 4]};
  }();
  return cases;
}

template <text::Suite suite>
void run_answers(std::string_view input) {
  judge(suite, few_cases<suite>(), text::read_json_lines(input, "answers.jsonl")).summary();
}

template <text::Suite suite>
Seeds answer_seeds() {
  std::string right;
  for (const text::JsonLine& line : few_cases<suite>()) {
    right += suite == text::Suite::tokenize
                 ? "{\"ids\":" + to_json(line.field()["ids"].value()) + "}"
             : suite == text::Suite::frame ? compact(to_json(answer_frame(line.field())))
                                           : compact(to_json(answer_parse(line.field())));
    right += "\n";
  }
  return {right, "{\"error\":\"no\"}\r\n\n{\"error\":1}"};
}

template <text::Suite suite>
constexpr Target answers{run_answers<suite>, answer_seeds<suite>};

constexpr Target from_ports[] = {{run_reply, reply_seeds},
                                 answers<text::Suite::tokenize>,
                                 answers<text::Suite::frame>,
                                 answers<text::Suite::parse>};

}  // namespace

const Target server_reply{run_completion, completion_seeds};
const Target port_reply{[](std::string_view input) { run_one_of(from_ports, input); },
                        [] { return seeds_of_each(from_ports); }};

}  // namespace step5::fuzz
