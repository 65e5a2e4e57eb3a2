#include <catch2/catch.hpp>

#include "conformance/text/judge.hpp"
#include "conformance/text/suites.hpp"
#include "conformance/text/traps.hpp"
#include "ref_cpu/base/file.hpp"

namespace step5::text {
namespace {

using Catch::Contains;
using Lines = std::vector<JsonLine>;
using Status = CaseResult::Status;

Lines lines(std::string_view text) { return read_json_lines(text, "test"); }

Lines encode_each(const Lines& cases, const Encoder& encode) {
  Lines answers;
  for (const JsonLine& line : cases) {
    answers.push_back(
        {Value::object().add("ids", to_value(encode(line.field()["text"].string())))});
  }
  return answers;
}

CaseResult judge_one(Suite suite, std::string_view item, std::string_view answer) {
  return judge(suite, lines(item), lines(answer)).cases.at(0);
}

}  // namespace

TEST_CASE("the text suites pass, and only the user's tokenizer is skipped") {
  for (const Outcome& outcome : run_suites()) {
    CAPTURE(outcome.check, outcome.detail);
    CHECK(outcome.status == (outcome.subject == "tokenizer.json" ? Outcome::Status::skipped
                                                                 : Outcome::Status::passed));
  }
}

// CTest runs this case alone, so that it can be reported as skipped.
TEST_CASE("the stand-in tokenizer gives the recorded and the real ids", "[.stand-in]") {
  const Path outside = Path(STEP5_SOURCE_DIR) / "../shared/data/outside";
  if (!std::filesystem::exists(outside / "standin.tokenizer.json")) {
    std::printf("skipped: %s holds no stand-in tokenizer\n", outside.c_str());
    std::exit(77);
  }
  const TokenizerSpec spec = open_tokenizer(outside / "standin.tokenizer.json").spec();
  CHECK(spec.splits == synthetic_tokenizer().spec().splits);
  const Tokenizer tokenizer(spec);
  const Encoder encode = [&](std::string_view text) { return tokenizer.encode(text); };
  const Lines cases = lines(bundled_cases(Suite::tokenize));
  const Lines real = lines(read_file(outside / "step5-encodings.jsonl"));
  CHECK(judge(Suite::tokenize, cases, encode_each(cases, encode)).count(Status::passed) == 313);
  CHECK(judge(Suite::tokenize, real, encode_each(real, encode)).count(Status::passed) == 16);
  for (const Trap& trap : traps_of(spec)) {
    CAPTURE(trap.id);
    CHECK(judge(Suite::tokenize, cases, encode_each(cases, trap.encode)).count(Status::passed) <
          313);
  }
}

TEST_CASE("the o200k split is reported, and fails only against the user's own file") {
  const Lines cases = lines(bundled_cases(Suite::tokenize));
  TokenizerFile file = synthetic_tokenizer();
  for (const Trap& trap : traps_of(file.spec())) {
    const Judgement judgement =
        judge(Suite::tokenize, cases, encode_each(cases, trap.encode), &file);
    CHECK(judgement.cause == trap.id);
    CHECK(judgement.passed() == (trap.id == "o200k-split"));
  }
  const Lines answers = encode_each(cases, traps_of(file.spec()).at(2).encode);
  file.json += " ";
  const Judgement strict = judge(Suite::tokenize, cases, answers, &file);
  CHECK((strict.cause == "o200k-split" && !strict.passed() && strict.count(Status::reported) == 0));
}

TEST_CASE("a wrong answer is shown at its first difference") {
  const CaseResult ids =
      judge_one(Suite::tokenize, R"({"text": "x", "ids": [1, 2]})", R"({"ids": [1]})");
  CHECK((ids.status == Status::failed && ids.detail == "token 1: expected 2, found the end"));
  CHECK(judge_one(Suite::tokenize, R"({"text": "x", "ids": [1], "regex_sensitive": true})",
                  R"({"ids": [2]})")
            .status == Status::reported);
  CHECK(judge_one(Suite::frame, R"({"expect": "架é"})", R"({"prompt": "架è"})").detail ==
        R"(character 1 after "架": expected "é" (U+00E9), found "è" (U+00E8))");
  CHECK(judge_one(Suite::frame, R"({"expect": ""})", R"({"error": "no"})").status ==
        Status::failed);

  const std::string_view call =
      R"({"expect": {"tool_calls": [{"name": "f", "arguments": {"a": 1}}]}})";
  CHECK(judge_one(Suite::parse, call,
                  R"({"content": null, "tool_calls": [{"name": "f", "arguments": "{\"a\":1}"}]})")
            .status == Status::passed);
  CHECK_THAT(
      judge_one(Suite::parse, call, R"({"tool_calls": [{"name": "f", "arguments": {"a": "1"}}]})")
          .detail,
      Contains("tool_calls[0], arguments, character 6"));
  CHECK(judge_one(Suite::parse, call, R"({"tool_calls": []})").detail ==
        "tool_calls: expected 1, found 0");
}

TEST_CASE("no answer to a disputed case fails") {
  const Lines cases = lines(bundled_file("tool-calls-disputed.jsonl"));
  const Lines answers(cases.size(), lines(R"({"content": "?"})")[0]);
  const Judgement judgement = judge(Suite::parse, cases, answers);
  CHECK(judgement.count(Status::reported) == 23);
  CHECK(judgement.cases[0].detail == "disputed; agrees with no vendor parser");
}

TEST_CASE("answers that do not line up with the cases are refused") {
  const Lines cases = lines("{\"id\": \"a\", \"expect\": \"\"}\n{\"id\": \"b\", \"expect\": \"\"}");
  CHECK_THROWS_WITH(judge(Suite::frame, cases, lines("{}")), Contains("has 1 answers"));
  CHECK_THROWS_WITH(judge(Suite::frame, cases, lines("{\"id\": \"b\"}\n{}")),
                    Contains("in the order"));
  CHECK_THROWS_WITH(judge(Suite::frame, cases, lines("{}\n{}")),
                    Contains("line 1: prompt is missing"));
}

}  // namespace step5::text
