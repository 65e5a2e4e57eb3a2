// Judges answers to the text suites: this project's own, or a port's.
#pragma once

#include "fixtures/text/bundled.hpp"
#include "ref_cpu/text/json_lines.hpp"

namespace step5::text {

/// Named after the commands that answer them.
enum class Suite { tokenize, frame, parse, detokenize, tile };

std::string_view name_of(Suite suite);
/// An InputError for an unknown name.
Suite suite_named(std::string_view name);

/// JSON Lines. The disputed cases of `parse` and `tile` come last.
std::string bundled_cases(Suite suite);
/// The ids of `detokenize` are this tokenizer's, and otherwise the synthetic one's.
std::string bundled_cases(Suite suite, const TokenizerFile& tokenizer);

inline bool needs_tokenizer(Suite suite) {
  return suite == Suite::tokenize || suite == Suite::detokenize;
}

struct CaseResult {
  /// `reported`: the right answer is not known, so the case neither passes nor fails.
  enum class Status { passed, failed, reported };

  std::string name;
  Status status;
  std::string detail;
};

std::string_view name_of(CaseResult::Status status);

struct Judgement {
  std::vector<CaseResult> cases;
  /// A known trap that gives exactly these answers, and what it is.
  std::string cause, explanation;

  Index count(CaseResult::Status status) const;
  bool passed() const { return count(CaseResult::Status::failed) == 0; }
  /// Such as "50 passed, 2 failed, 23 reported".
  std::string summary() const;
};

/// Answers go with cases by order; those to disputed cases at the end may be left out. Expected ids
/// are those in the cases, unless a `tokenizer` is given to make them.
Judgement judge(Suite suite, const std::vector<JsonLine>& cases,
                const std::vector<JsonLine>& answers, const TokenizerFile* tokenizer = nullptr);

}  // namespace step5::text
