#include "conformance/text/judge.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/file.hpp"
#include "tools/cli/text_io.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

using namespace text;
using Status = CaseResult::Status;

constexpr Index most_listed = 30;

struct CheckTextOptions {
  std::string suite;
  std::string answers = "-";
  std::string cases;
  std::string tokenizer;
  std::string json;
};

std::vector<JsonLine> read_lines(const std::string& path) {
  std::vector<JsonLine> lines = read_json_lines(read_text(path), origin_of(path).name);
  if (lines.empty()) throw InputError("{}: is empty, expected JSON Lines", origin_of(path).name);
  return lines;
}

std::string_view verdict_of(const Judgement& judgement) {
  return judgement.passed() ? "passed" : "failed";
}

std::string describe(const Judgement& judgement) {
  std::string out;
  for (const Status listed : {Status::reported, Status::failed}) {
    Index count = 0;
    for (const auto& [name, status, detail] : judgement.cases) {
      if (status != listed || ++count > most_listed) continue;
      out += fmt::format("{:8}  {}: {}\n", name_of(status), name, detail);
    }
    if (count > most_listed) {
      out += fmt::format("{:8}  {} more (see --json)\n", name_of(listed), count - most_listed);
    }
  }
  if (!judgement.cause.empty()) {
    out += fmt::format("cause = {}: {}\n", judgement.cause, judgement.explanation);
  }
  return out + fmt::format("verdict = {} ({})\n", verdict_of(judgement), judgement.summary());
}

Value to_report(Suite suite, const Judgement& judgement) {
  Value cases = Value::array();
  for (const auto& [name, status, detail] : judgement.cases) {
    cases.items.emplace_back(Value::object())
        .add("name", Value::string(name))
        .add("status", Value::string(name_of(status)))
        .add("detail", Value::string(detail));
  }
  return Value::object()
      .add("suite", Value::string(name_of(suite)))
      .add("verdict", Value::string(verdict_of(judgement)))
      .add("cause", judgement.cause.empty() ? Value{} : Value::string(judgement.cause))
      .add("cases", std::move(cases));
}

ExitStatus run(const CheckTextOptions& options) {
  const Suite suite = suite_named(options.suite);
  ResultFile json(options.json, {options.answers, options.cases, options.tokenizer});
  std::optional<TokenizerFile> tokenizer;
  if (!options.tokenizer.empty()) {
    if (!needs_tokenizer(suite))
      throw InputError("--tokenizer goes with the suite tokenize only, and with detokenize");
    tokenizer = open_tokenizer(options.tokenizer);
  }
  const std::vector<JsonLine> cases =
      options.cases.empty()
          ? read_json_lines(bundled_cases(suite, tokenizer.value_or(synthetic_tokenizer())),
                            "the suite")
          : read_lines(options.cases);
  const Judgement judgement =
      judge(suite, cases, read_lines(options.answers), tokenizer ? &*tokenizer : nullptr);
  json.write(to_json(to_report(suite, judgement)) + "\n", describe(judgement));
  return judgement.passed() ? exit_passed : exit_failed;
}

}  // namespace

Action check_text(Command& command) {
  const auto o = std::make_shared<CheckTextOptions>();
  command.describe("Judge a port's answers to a text suite",
                   "step5 check-text tokenize answers.jsonl --tokenizer tokenizer.json");
  command.add("suite", o->suite, "tokenize, frame, parse, detokenize or tile")
      .value("SUITE")
      .required();
  command.add("answers", o->answers, "A line for each case, in order (default: standard input)")
      .value("FILE");
  command.add("--tokenizer", o->tokenizer, "The tokenizer.json that the port ran with")
      .value("FILE");
  command.add("--cases", o->cases, "Cases to use in place of the bundled ones").value("FILE");
  command.add("--json", o->json, "Write every case's result; - is standard output").value("FILE");
  return [o] { return run(*o); };
}

}  // namespace step5::commands
