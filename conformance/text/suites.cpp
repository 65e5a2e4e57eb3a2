#include "conformance/text/suites.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "conformance/text/answers.hpp"
#include "conformance/text/judge.hpp"
#include "conformance/text/traps.hpp"
#include "ref_cpu/text/reply_parser.hpp"

namespace step5::text {
namespace {

using Lines = std::vector<JsonLine>;
using Status = CaseResult::Status;

Lines cases_of(Suite suite) {
  return read_json_lines(bundled_cases(suite), fmt::format("the {} suite", name_of(suite)));
}

Lines answer_each(const Lines& cases, const std::function<Value(const Field&)>& answer) {
  Lines answers;
  for (const JsonLine& line : cases) answers.push_back({answer(line.field()), line.origin});
  return answers;
}

Lines encode_each(const Lines& cases, const Encoder& encode) {
  return answer_each(cases, [&](const Field& item) {
    return Value::object().add("ids", to_value(encode(item["text"].string())));
  });
}

Outcome outcome_of(std::string check, std::string subject, const Judgement& judgement) {
  std::string detail = judgement.summary();
  const auto first = std::ranges::find(judgement.cases, Status::failed, &CaseResult::status);
  if (first != judgement.cases.end()) detail += fmt::format("; {}: {}", first->name, first->detail);
  return {std::move(check), std::move(subject), Outcome::passed_if(judgement.passed()), detail};
}

/// Ours must give what Hugging Face tokenizers gave, on the regex-sensitive cases too.
Outcome check_synthetic_ids(const Lines& cases) {
  const TokenizerFile file = synthetic_tokenizer();
  const Lines recorded = read_json_lines(bundled_file("synthetic-ids.jsonl"), "the recorded ids");
  Judgement judgement = judge(Suite::tokenize, cases, recorded, &file);
  for (CaseResult& result : judgement.cases) {
    if (result.status == Status::reported) result.status = Status::failed;
  }
  return outcome_of("text tokenize", "synthetic", judgement);
}

/// Plays a port that has fallen into each trap, which the suite must notice and name.
Outcome check_traps(const Lines& cases) {
  const TokenizerFile file = synthetic_tokenizer();
  bool all_named = true;
  std::string detail = "cases that differ:";
  for (const Trap& trap : traps_of(file.spec())) {
    const Judgement judgement =
        judge(Suite::tokenize, cases, encode_each(cases, trap.encode), &file);
    all_named = all_named && judgement.cause == trap.id;
    detail += fmt::format("{} {} {}{}", detail.ends_with(':') ? "" : ",", trap.id,
                          std::ssize(cases) - judgement.count(Status::passed),
                          judgement.cause == trap.id ? "" : " (not named)");
  }
  return {"text traps", "synthetic", Outcome::passed_if(all_named), detail};
}

/// The file is the authority on its own ids, so a difference from the recorded ones only informs.
Outcome check_own_tokenizer(const Lines& cases, const std::string& name) {
  Outcome outcome{"text tokenize", "tokenizer.json", Outcome::Status::skipped,
                  "no --tokenizer given"};
  if (name.empty()) return outcome;
  const Tokenizer tokenizer(open_tokenizer(name).spec());
  Index restored = 0;
  Index as_recorded = 0;
  for (const JsonLine& line : cases) {
    const std::string text = line.field()["text"].string();
    const std::vector<Token> ids = tokenizer.encode(text);
    restored += tokenizer.decode(ids) == text ? 1 : 0;
    as_recorded += ids == read_ids(line.field()["ids"]) ? 1 : 0;
  }
  const std::optional<Marker> misplaced = tokenizer.misplaced_marker();
  outcome.status = Outcome::passed_if(!misplaced && restored == std::ssize(cases));
  outcome.detail = fmt::format("of {} cases, {} decode back and {} have the recorded ids",
                               cases.size(), restored, as_recorded);
  if (misplaced) outcome.detail += fmt::format("; {} is not id {}", misplaced->text, misplaced->id);
  return outcome;
}

Value answer_parse_streamed(const Field& item) {
  ReplyParser parser(read_tools(item));
  const Field output = item["output"];
  Reply reply;
  for (const char byte : output.string()) reply += parser.feed({&byte, 1});
  return to_value(reply += parser.finish());
}

Outcome check(Suite suite, std::string subject, const std::function<Value(const Field&)>& answer) {
  const Lines cases = cases_of(suite);
  return outcome_of(fmt::format("text {}", name_of(suite)), std::move(subject),
                    judge(suite, cases, answer_each(cases, answer)));
}

}  // namespace

std::vector<Outcome> run_suites(const std::string& tokenizer) {
  const Lines texts = cases_of(Suite::tokenize);
  const Tokenizer synthetic(synthetic_tokenizer().spec());
  return {check_synthetic_ids(texts),
          check_own_tokenizer(texts, tokenizer),
          check_traps(texts),
          check(Suite::frame, "reference", answer_frame),
          check(Suite::parse, "whole", answer_parse),
          check(Suite::parse, "streamed", answer_parse_streamed),
          check(Suite::detokenize, "synthetic",
                [&](const Field& item) { return answer_detokenize(synthetic, item); }),
          check(Suite::tile, "reference", answer_tile)};
}

}  // namespace step5::text
