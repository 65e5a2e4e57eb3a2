// Builds a Value from the events of nlohmann/json's parser.
#include <nlohmann/json.hpp>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json_size.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/base/mistaken_file.hpp"
#include "ref_cpu/text/value.hpp"

namespace step5::text {
namespace {

using Json = nlohmann::json;

constexpr std::size_t context_bytes = 12;

class Builder : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(bool allow_repeats) : allow_repeats_(allow_repeats) {}

  std::optional<Value> read(std::string_view text) {
    // The library would take a NUL for the end of the input.
    if (const std::size_t nul = text.find('\0'); nul != text.npos) {
      refuse("found a NUL byte", nul);
      return std::nullopt;
    }
    const Index most_keys = limits::token_id + 1;  // a vocabulary is one object
    if (const std::string limit = exceeded_json_limit(text, most_keys); !limit.empty()) {
      refuse("one with " + limit);
      return std::nullopt;
    }
    if (!Json::sax_parse(text, this)) return std::nullopt;
    return std::move(open_.front().items.front());
  }

  const std::string& complaint() const { return complaint_; }
  /// Known for bad syntax only.
  std::optional<std::size_t> position() const { return position_; }

  bool null() override { return put({}); }
  bool boolean(bool value) override { return put(Value::boolean(value)); }
  bool number_integer(number_integer_t value) override { return put(Value::integer(value)); }
  bool number_unsigned(number_unsigned_t value) override {
    return put({Value::Kind::integer, std::to_string(value)});
  }
  bool number_float(number_float_t value, const string_t& spelling) override {
    const bool is_long_integer = spelling.find_first_not_of("-0123456789") == spelling.npos;
    return put(is_long_integer ? Value{Value::Kind::integer, spelling} : Value::real(value));
  }
  bool string(string_t& content) override { return put(Value::string(content)); }
  bool binary(binary_t& /*bytes*/) override { return false; }

  bool start_array(std::size_t /*size*/) override { return enter(Value::array()); }
  bool end_array() override { return leave(); }
  bool start_object(std::size_t /*size*/) override { return enter(Value::object()); }
  bool key(string_t& name) override {
    open_.back().keys.push_back(name);
    return true;
  }
  bool end_object() override {
    const std::optional<std::string> repeated = open_.back().merge_repeated_keys();
    if (!repeated || allow_repeats_) return leave();
    return refuse(fmt::format("the key {} appears twice", quote(abridge(*repeated))));
  }

  bool parse_error(std::size_t bytes_read, const std::string& /*token*/,
                   const Json::exception& error) override {
    std::string_view detail = error.what();  // "[json.exception.…] … - DETAIL; last read: …"
    detail = detail.substr(0, detail.find("; last read"));
    const std::size_t dash = detail.find(" - ");
    detail.remove_prefix(dash != detail.npos ? dash + 3 : detail.find(' ') + 1);
    return refuse(abridge(detail, 120), bytes_read - 1);
  }

 private:
  bool put(Value value) {
    open_.back().items.push_back(std::move(value));
    return true;
  }

  bool enter(Value container) {
    if (std::ssize(open_) > limits::text_json_depth) {
      return refuse(fmt::format("nested over {} deep", limits::text_json_depth));
    }
    open_.push_back(std::move(container));
    return true;
  }

  bool leave() {
    Value container = std::move(open_.back());
    open_.pop_back();
    return put(std::move(container));
  }

  bool refuse(std::string complaint, std::optional<std::size_t> position = std::nullopt) {
    complaint_ = std::move(complaint);
    position_ = position;
    return false;
  }

  bool allow_repeats_;
  std::vector<Value> open_{Value::array()};  // the outermost only receives the result
  std::string complaint_;
  std::optional<std::size_t> position_;
};

}  // namespace

Value read_json(std::string_view text, const Origin& origin) {
  refuse_mistaken_file(text, origin.name, "JSON");
  require_utf8(text, origin);
  Builder builder(/*allow_repeats=*/false);
  if (std::optional<Value> value = builder.read(text)) return std::move(*value);
  const std::optional<std::size_t> position = builder.position();
  if (!position) {
    throw InputError("{}: the value from line {}: expected JSON: {}", origin.name,
                     origin.first_line, builder.complaint());
  }
  const std::size_t start =
      start_of_character(text, *position - std::min(*position, context_bytes));
  throw InputError("{}: expected JSON: {}, near {}", origin.locate(text, *position),
                   builder.complaint(), quote(abridge(text.substr(start), 2 * context_bytes)));
}

std::optional<Value> try_read_json(std::string_view text) {
  return Builder(/*allow_repeats=*/true).read(text);
}

}  // namespace step5::text
