#include "conformance/text/answers.hpp"

#include "ref_cpu/text/chat.hpp"
#include "ref_cpu/text/reply_parser.hpp"
#include "ref_cpu/text/tiling.hpp"
#include "ref_cpu/text/utf8.hpp"

namespace step5::text {

Value answer_tokenize(const Tokenizer& tokenizer, const Field& item) {
  return Value::object().add("ids", to_value(tokenizer.encode(item["text"].string())));
}

Value answer_detokenize(const Tokenizer& tokenizer, const Field& item) {
  Utf8Stream stream;
  Value deltas = Value::array();
  for (const Token id : read_ids(item["ids"]))
    deltas.items.push_back(Value::string(stream.push(tokenizer.bytes_of(id))));
  if (const std::string rest = stream.finish(); !rest.empty())
    deltas.items.push_back(Value::string(rest));
  return Value::object().add("deltas", std::move(deltas));
}

Value answer_frame(const Field& item) {
  std::vector<std::string> warnings;  // some cases are about what is left out
  return Value::object().add("prompt", Value::string(frame(read_conversation(item, warnings))));
}

Value answer_parse(const Field& item) {
  if (!item.has("deltas")) return to_value(parse_reply(item["output"].string(), read_tools(item)));
  ReplyParser parser(read_tools(item));
  Reply reply;
  for (const Field& delta : item["deltas"].list()) reply += parser.feed(delta.string());
  return to_value(reply += parser.finish());
}

Value answer_tile(const Field& item) {
  const Tiling tiling = tiling_of(item["width"].integer(1, longest_image_side),
                                  item["height"].integer(1, longest_image_side));
  return Value::object()
      .add("window", Value::integer(tiling.window))
      .add("columns", Value::integer(tiling.columns))
      .add("rows", Value::integer(tiling.rows))
      .add("ids", to_value(placeholder_ids(tiling)));
}

}  // namespace step5::text
