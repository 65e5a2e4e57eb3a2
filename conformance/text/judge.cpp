#include "conformance/text/judge.hpp"

#include <algorithm>

#include "conformance/text/difference.hpp"
#include "conformance/text/traps.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/text/tiling.hpp"

namespace step5::text {
namespace {

using Kind = Value::Kind;
using Status = CaseResult::Status;
using Lines = std::vector<JsonLine>;

constexpr std::string_view suite_names[] = {"tokenize", "frame", "parse", "detokenize", "tile"};
constexpr std::string_view vendor_parsers[] = {"vllm_python_whole", "vllm_python_streamed",
                                               "vllm_rust_by_reading"};

bool is_disputed(const JsonLine& line) {
  return line.field().has(vendor_parsers[0]) || line.field().has("disputed");
}

std::string name_of(const JsonLine& line) {
  const Field item = line.field();
  if (item.has("id")) return item["id"].string();
  const std::string place = fmt::format("line {}", line.origin.first_line);
  return item.has("text") ? place + " " + quote(abridge(item["text"].string(), 30)) : place;
}

/// A port may answer {"error": …} to a case that it cannot handle.
std::string refusal(const Field& answer) {
  if (!answer.has("error")) return "";
  return "answered with the error " + abridge(to_json(answer["error"].value()), 120);
}

CaseResult settle(const JsonLine& line, std::string difference, Status if_different) {
  const Status status = difference.empty() ? Status::passed : if_different;
  return {name_of(line), status, std::move(difference)};
}

void check_pairing(const Lines& cases, const Lines& answers) {
  if (cases.empty()) throw InputError("there are no cases, expected at least one");
  const std::size_t paired = std::min(cases.size(), answers.size());
  if (answers.size() > paired || answers.empty() ||
      !std::all_of(cases.begin() + paired, cases.end(), is_disputed)) {
    throw InputError("{}: has {} answers, expected one for each of the {} cases",
                     answers.empty() ? "the input" : answers[0].origin.name, answers.size(),
                     cases.size());
  }
  for (std::size_t i = 0; i < paired; ++i) {
    const Field answer = answers[i].field();
    const Value* id = cases[i].value.find("id");
    if (id != nullptr && answer.has("id") && answer["id"].value() != *id) {
      answer["id"].fail(to_json(*id) + ", since answers come in the order of the cases");
    }
  }
}

Judgement judge_ids(const Lines& cases, const Lines& answers, const TokenizerFile* file) {
  std::optional<Tokenizer> tokenizer;
  std::vector<Trap> traps;
  if (file != nullptr) {
    const TokenizerSpec spec = file->spec();
    tokenizer.emplace(spec);
    traps = traps_of(spec);
  }
  const bool pattern_is_known = file != nullptr && !file->is_synthetic();

  Judgement judgement;
  std::vector<bool> explains(traps.size(), true);
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const Field item = cases[i].field();
    const Field answer = answers[i].field();
    const std::string& text = item["text"].string();
    std::string difference = refusal(answer);
    bool in_doubt = item.flag("regex_sensitive");
    std::optional<std::vector<Token>> found;
    if (difference.empty()) {
      found = read_ids(answer["ids"]);
      difference = tokenizer ? first_difference(tokenizer->encode(text), *found, &*tokenizer)
                             : first_difference(read_ids(item["ids"]), *found, nullptr);
    }
    for (std::size_t t = 0; t < traps.size(); ++t) {
      const bool agrees = traps[t].encode(text) == found;
      explains[t] = explains[t] && agrees;
      in_doubt = in_doubt || (agrees && traps[t].is_plausible);
    }
    const Status if_different = in_doubt && !pattern_is_known ? Status::reported : Status::failed;
    judgement.cases.push_back(settle(cases[i], std::move(difference), if_different));
  }

  const auto culprit = std::find(explains.begin(), explains.end(), true);
  if (culprit != explains.end() && judgement.count(Status::passed) < std::ssize(cases)) {
    judgement.cause = traps[culprit - explains.begin()].id;
    judgement.explanation = traps[culprit - explains.begin()].explanation;
  }
  return judgement;
}

CaseResult judge_prompt(const JsonLine& line, const Field& answer) {
  std::string difference = refusal(answer);
  if (difference.empty()) {
    difference = first_difference(line.field()["expect"].string(), answer["prompt"].string());
  }
  return settle(line, std::move(difference), Status::failed);
}

/// A port may hold text back, and may add a delta at the end for what it still holds.
CaseResult judge_deltas(const JsonLine& line, const Field& answer) {
  if (answer.has("error")) return settle(line, refusal(answer), Status::failed);
  const std::size_t ids = line.field()["ids"].list().size();
  const std::vector<Field> deltas = answer["deltas"].list();
  if (deltas.size() != ids && deltas.size() != ids + 1) {
    return settle(
        line, fmt::format("has {} deltas, expected one for each of the {} ids", deltas.size(), ids),
        Status::failed);
  }
  std::string text;
  for (const Field& delta : deltas) text += delta.string();
  return settle(line, first_difference(line.field()["expect"].string(), text), Status::failed);
}

/// Takes what servers send as well: null for empty text, and arguments as a string of JSON.
Reply read_reply(const Field& field) {
  Reply reply;
  if (!field.has("content") && !field.has("tool_calls") && !field.has("reasoning")) {
    field.fail("reasoning, content and tool_calls");
  }
  if (field.has("reasoning")) reply.reasoning = field["reasoning"].string();
  if (field.has("content")) reply.content = field["content"].string();
  if (!field.has("tool_calls")) return reply;
  for (const Field& call : field["tool_calls"].list()) {
    const Field function = call.has("function") ? call["function"] : call;
    Value arguments = function["arguments"].value();
    // A string that is not JSON is a wrong answer, not unusable input.
    if (arguments.kind == Kind::string)
      arguments = try_read_json(arguments.text).value_or(arguments);
    reply.calls.push_back({function["name"].string(), std::move(arguments)});
  }
  return reply;
}

/// Where a vendor's parser gave up, an answer agrees by giving up too, or by naming a problem.
bool agrees_with(const Field& outcome, const Field& answer) {
  if (outcome.is(Kind::string)) return answer.has("error") || answer.has("problems");
  return !answer.has("error") && first_difference(read_reply(outcome), read_reply(answer)).empty();
}

CaseResult report_dispute(const JsonLine& line, const Field& answer) {
  std::string agreeing;
  for (const std::string_view parser : vendor_parsers) {
    if (!agrees_with(line.field()[parser], answer)) continue;
    agreeing.append(agreeing.empty() ? "" : ", ") += parser;
  }
  return {name_of(line), Status::reported,
          "disputed; agrees with " + (agreeing.empty() ? "no vendor parser" : agreeing)};
}

CaseResult judge_reply(const JsonLine& line, const Field& answer) {
  if (is_disputed(line)) return report_dispute(line, answer);
  std::string difference = refusal(answer);
  if (difference.empty()) {
    const Reply found = read_reply(answer);
    difference = first_difference(read_reply(line.field()["expect"]), found);
    // Ports that recover a call from the reasoning differ in the text that they leave around it.
    if (line.field().has("recovered") &&
        first_difference(read_reply(line.field()["recovered"]), Reply{.calls = found.calls})
            .empty())
      difference.clear();
  }
  return settle(line, std::move(difference), Status::failed);
}

/// The ids tell the number of crops and their rows. The rest is compared if the port gives it.
std::string tiling_difference(const Field& expect, const Field& answer) {
  if (answer.has("error")) return refusal(answer);
  constexpr Index most_crops = 1024;
  const Tiling tiling{expect["window"].integer(0, longest_image_side),
                      expect["columns"].integer(0, most_crops),
                      expect["rows"].integer(0, most_crops)};
  const std::vector<Token> expected = placeholder_ids(tiling);
  const std::vector<Token> found = read_ids(answer["ids"]);
  if (found.size() != expected.size())
    return fmt::format("has {} tokens, expected {}", found.size(), describe(tiling));
  for (const char* key : {"window", "columns", "rows"}) {
    if (answer.has(key) && answer[key].value() != expect[key].value())
      return fmt::format("has {} {}, expected {}", key, abridge(to_json(answer[key].value()), 30),
                         describe(tiling));
  }
  return first_difference(expected, found, nullptr);
}

CaseResult judge_tiling(const JsonLine& line, const Field& answer) {
  const std::string difference = tiling_difference(line.field()["expect"], answer);
  if (!is_disputed(line)) return settle(line, difference, Status::failed);
  return {name_of(line), Status::reported,
          fmt::format("disputed ({}); {}", line.field()["disputed"].string(),
                      difference.empty() ? "agrees with the reference" : difference)};
}

}  // namespace

std::string_view name_of(Suite suite) { return suite_names[static_cast<int>(suite)]; }

Suite suite_named(std::string_view name) {
  const auto* found = std::ranges::find(suite_names, name);
  if (found != std::end(suite_names)) return static_cast<Suite>(found - suite_names);
  throw InputError("suite {} is unknown, expected tokenize, frame, parse, detokenize or tile",
                   quote(name));
}

std::string bundled_cases(Suite suite) { return bundled_cases(suite, synthetic_tokenizer()); }

std::string bundled_cases(Suite suite, const TokenizerFile& tokenizer) {
  if (suite == Suite::detokenize) {
    const Tokenizer encoder(tokenizer.spec());
    std::string cases;
    for (JsonLine& line : read_json_lines(bundled_file("split-characters.jsonl"), "the suite")) {
      const std::vector<Token> ids = encoder.encode(line.field()["expect"].string());
      cases += to_json(line.value.add("ids", to_value(ids))) + "\n";
    }
    return cases;
  }
  if (suite == Suite::tokenize) return std::string(bundled_file("tokenizer.jsonl"));
  if (suite == Suite::tile) return std::string(bundled_file("tiles.jsonl"));
  if (suite == Suite::frame) return std::string(bundled_file("chat.jsonl"));
  return std::string(bundled_file("tool-calls.jsonl"))
      .append(bundled_file("tool-calls-disputed.jsonl"));
}

std::string_view name_of(Status status) {
  constexpr std::string_view names[] = {"passed", "failed", "reported"};
  return names[static_cast<int>(status)];
}

Index Judgement::count(Status status) const {
  return std::ranges::count(cases, status, &CaseResult::status);
}

std::string Judgement::summary() const {
  return fmt::format("{} passed, {} failed, {} reported", count(Status::passed),
                     count(Status::failed), count(Status::reported));
}

Judgement judge(Suite suite, const Lines& cases, const Lines& answers,
                const TokenizerFile* tokenizer) {
  check_pairing(cases, answers);
  if (suite == Suite::tokenize) return judge_ids(cases, answers, tokenizer);
  const auto judge_case = suite == Suite::frame   ? judge_prompt
                          : suite == Suite::parse ? judge_reply
                          : suite == Suite::tile  ? judge_tiling
                                                  : judge_deltas;
  Judgement judgement;
  for (std::size_t i = 0; i < cases.size(); ++i) {
    judgement.cases.push_back(i < answers.size() ? judge_case(cases[i], answers[i].field())
                                                 : CaseResult{name_of(cases[i]), Status::reported,
                                                              "disputed; no answer"});
  }
  return judgement;
}

}  // namespace step5::text
