#include "ref_cpu/text/tokenizer.hpp"

namespace step5::text {

Tokenizer::Tokenizer(const TokenizerSpec& spec)
    : added_(spec.added), splitter_(spec.splits, spec.origin), bpe_(spec) {
  const auto define = [this](Token id, const std::string& bytes) {
    if (id >= std::ssize(bytes_)) bytes_.resize(id + 1);
    bytes_[id] = bytes;
  };
  for (const VocabularyEntry& entry : spec.vocabulary) define(entry.id, entry.bytes);
  for (const AddedToken& token : spec.added) define(token.id, token.content);
}

std::vector<Token> Tokenizer::encode(std::string_view text, const Origin& origin) const {
  require_utf8(text, origin);
  std::vector<Token> ids;
  const Splitter::Visitor merge = [&](std::string_view piece) { bpe_.encode(piece, ids); };
  for (const Segment& segment : added_.cut(text)) {
    if (segment.added) {
      ids.push_back(*segment.added);
    } else {
      splitter_.split(segment.text, merge);
    }
  }
  return ids;
}

std::string Tokenizer::decode(std::span<const Token> ids) const {
  Utf8Stream stream;
  std::string text;
  for (const Token id : ids) text += stream.push(bytes_of(id));
  return text + stream.finish();
}

std::string_view Tokenizer::bytes_of(Token id) const {
  return id >= 0 && id < std::ssize(bytes_) ? std::string_view(bytes_[id]) : std::string_view();
}

std::optional<Marker> Tokenizer::misplaced_marker() const {
  for (const Marker& marker : markers::all) {
    if (encode(marker.text) != std::vector{marker.id}) return marker;
  }
  return std::nullopt;
}

Value to_value(std::span<const Token> ids) {
  Value list = Value::array();
  list.items.reserve(ids.size());
  for (const Token id : ids) list.items.push_back(Value::integer(id));
  return list;
}

std::vector<Token> read_ids(const Field& list) {
  if (!list.is(Value::Kind::array)) list.fail("a list of token ids");
  std::vector<Token> ids(list.value().items.size());
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = list.item(i).integer(0, INT32_MAX);
  return ids;
}

}  // namespace step5::text
