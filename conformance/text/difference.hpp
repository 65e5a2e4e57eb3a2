// Says where an answer first departs from the expected one. Each is empty when the two are equal.
#pragma once

#include "ref_cpu/text/reply.hpp"
#include "ref_cpu/text/tokenizer.hpp"

namespace step5::text {

/// With a tokenizer, the two tokens are also shown as text.
std::string first_difference(std::span<const Token> expected, std::span<const Token> found,
                             const Tokenizer* tokenizer);
std::string first_difference(std::string_view expected, std::string_view found);
/// Compares reasoning, content and calls. The order of keys counts, and 3 differs from 3.0.
std::string first_difference(const Reply& expected, const Reply& found);

/// A token as quoted text. Bytes of a character that it only shares are shown as \xNN.
std::string show_token(const Tokenizer& tokenizer, Token id);

}  // namespace step5::text
