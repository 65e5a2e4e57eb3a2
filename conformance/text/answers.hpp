// The reference's answer to one case of each suite.
#pragma once

#include "ref_cpu/text/tokenizer.hpp"
#include "ref_cpu/text/value.hpp"

namespace step5::text {

Value answer_tokenize(const Tokenizer& tokenizer, const Field& item);
/// The text that each id completes.
Value answer_detokenize(const Tokenizer& tokenizer, const Field& item);
Value answer_frame(const Field& item);
Value answer_parse(const Field& item);
Value answer_tile(const Field& item);

}  // namespace step5::text
