#include "conformance/text/answers.hpp"

#include "ref_cpu/text/chat.hpp"
#include "ref_cpu/text/reply_parser.hpp"

namespace step5::text {

Value answer_tokenize(const Tokenizer& tokenizer, const Field& item) {
  return Value::object().add("ids", to_value(tokenizer.encode(item["text"].string())));
}

Value answer_frame(const Field& item) {
  std::vector<std::string> warnings;  // some cases are about what is left out
  return Value::object().add("prompt", Value::string(frame(read_conversation(item, warnings))));
}

Value answer_parse(const Field& item) {
  return to_value(parse_reply(item["output"].string(), read_tools(item)));
}

}  // namespace step5::text
