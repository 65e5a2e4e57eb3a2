#include "ref_cpu/text/splitter.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/text/unicode_twins.hpp"
#include "ref_cpu/text/value.hpp"

namespace step5::text {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string error_text(int code) {
  char message[256] = {};
  pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(message), sizeof message);
  return message;
}

/// The patterns of a tokenizer.json are written for Oniguruma. Returns the first construct that
/// PCRE2 would accept and read differently, or nothing.
std::string_view foreign_construct(std::string_view pattern) {
  bool in_class = false;
  for (std::size_t at = 0; at < pattern.size(); ++at) {
    const std::string_view two = pattern.substr(at, 2);
    if (two[0] == '\\') {
      if (two.find_first_of("wWbBhHvVQ") != two.npos) return two;
      const bool has_braces =
          pattern.substr(at + two.size()).starts_with('{') && two.find_first_of("pPx") != two.npos;
      at = has_braces ? std::min(pattern.find('}', at), pattern.size()) : at + 1;
    } else if (in_class ? two[0] == '[' || two == "&&" : two == "}+") {
      return two;
    } else if (two[0] == '[' || two[0] == ']') {
      in_class = two[0] == '[';
    }
  }
  return {};
}

std::shared_ptr<pcre2_code> compile(std::string_view pattern, const std::string& origin) {
  if (const std::string_view construct = foreign_construct(pattern); !construct.empty()) {
    throw InputError("{}: the split {} uses {}, which is not implemented", origin,
                     quote(abridge(pattern)), construct);
  }
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(
      units(pattern), pattern.size(),
      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr);
  if (code == nullptr) {
    throw InputError("{}: the split {} fails at offset {}, expected a regular expression: {}",
                     origin, quote(abridge(pattern)), offset, error_text(error));
  }
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // if it fails, matching is only slower
  return {code, pcre2_code_free};
}

}  // namespace

/// The state of one call to split(), so that threads can share a Splitter.
class Splitter::Run {
 public:
  Run(const Splitter& splitter, std::string_view text, const Visitor& visit)
      : splitter_(splitter), text_(text), twinned_(with_unicode_twins(text)), visit_(visit) {
    if (!match_ || !context_) throw std::bad_alloc();
    // A run of ten million spaces is backtracked over once, so the limit grows with the text.
    const Index steps = limits::match_steps + limits::match_steps_per_byte * std::ssize(text);
    pcre2_set_match_limit(context_.get(), std::min<Index>(steps, UINT32_MAX));
  }

  /// Cuts the bytes from `begin` to `end` by the patterns from `level` on.
  void cut(std::size_t level, std::size_t begin, std::size_t end) {
    if (begin == end) return;
    if (level == splitter_.patterns_.size()) return visit_(text_.substr(begin, end - begin));

    // The piece is the whole subject, so lookahead stops at its end.
    const std::string_view piece = std::string_view(twinned_).substr(begin, end - begin);
    std::size_t done = 0;
    for (std::size_t from = 0; from < piece.size() && search(level, piece, from);) {
      const PCRE2_SIZE* found = pcre2_get_ovector_pointer(match_.get());
      const std::size_t match_begin = found[0];
      const std::size_t match_end = found[1];
      cut(level + 1, begin + done, begin + match_begin);
      cut(level + 1, begin + match_begin, begin + match_end);
      from = done = match_end;
      if (match_begin == match_end && from < piece.size()) {
        from += first_character(piece.substr(from)).size;
      }
    }
    cut(level + 1, begin + done, end);
  }

 private:
  bool search(std::size_t level, std::string_view piece, std::size_t from) {
    const int status = pcre2_match(splitter_.patterns_[level].get(), units(piece), piece.size(),
                                   from, PCRE2_NO_UTF_CHECK, match_.get(), context_.get());
    if (status >= 0 || status == PCRE2_ERROR_NOMATCH) return status >= 0;
    throw InputError("{}: split {} cannot be matched against this text: {}", splitter_.origin_,
                     level + 1, error_text(status));
  }

  const Splitter& splitter_;
  std::string_view text_;
  std::string twinned_;
  const Visitor& visit_;
  Owned<pcre2_match_data> match_{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owned<pcre2_match_context> context_{pcre2_match_context_create(nullptr),
                                      pcre2_match_context_free};
};

Splitter::Splitter(const std::vector<std::string>& patterns, const std::string& origin)
    : origin_(origin) {
  for (const std::string& pattern : patterns) patterns_.push_back(compile(pattern, origin));
}

void Splitter::split(std::string_view text, const Visitor& visit) const {
  Run(*this, text, visit).cut(0, 0, text.size());
}

}  // namespace step5::text
