#include "ref_cpu/base/json.hpp"

#include <fmt/format.h>

#include <set>
#include <vector>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json_size.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/base/mistaken_file.hpp"
#include "ref_cpu/base/spelling.hpp"

namespace step5 {
namespace {

/// A first pass that refuses what the library would accept silently.
class StrictScan : public nlohmann::json_sax<Json> {
 public:
  explicit StrictScan(std::string_view origin) : origin_(origin) {}

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(std::size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool start_array(std::size_t) override { return enter(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (keys_.back().insert(name).second) return true;
    throw InputError("{}: the key {} appears twice, expected once", origin_, Json(name).dump());
  }

  bool parse_error(std::size_t, const std::string&, const Json::exception& error) override {
    const std::string_view detail = error.what();  // "[json.exception.…] parse error at line …"
    throw InputError("{}: expected JSON: {}", origin_, detail.substr(detail.find(' ') + 1, 200));
  }

 private:
  bool enter() {
    keys_.emplace_back();
    if (std::ssize(keys_) <= limits::json_depth) return true;
    throw InputError("{}: expected JSON nested at most {} deep", origin_, limits::json_depth);
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::string_view origin_;
  std::vector<std::set<std::string>> keys_;
};

}  // namespace

Json parse_json_object(std::string_view text, std::string_view origin) {
  refuse_mistaken_file(text, origin, "JSON");
  if (const std::string limit = exceeded_json_limit(text, limits::object_keys); !limit.empty()) {
    throw InputError("{}: expected JSON with {}", origin, limit);
  }
  StrictScan scan(origin);
  Json::sax_parse(text, &scan);
  Json value = Json::parse(text);
  JsonField(value, std::string(origin)).object();
  return value;
}

std::string to_text(const OrderedJson& value) {
  return value.dump(1, ' ', false, OrderedJson::error_handler_t::replace) + "\n";
}

JsonField::JsonField(const Json& value, std::string origin, std::string key)
    : value_(&value), origin_(std::move(origin)), key_(std::move(key)) {}

bool JsonField::has(const std::string& key) const {
  const auto found = object().find(key);
  return found != object().end() && !found->is_null();
}

JsonField JsonField::operator[](const std::string& key) const {
  std::string path = path_to(key);
  if (!has(key)) throw InputError("{}: {} is missing, expected a value", origin_, path);
  return {value_->at(key), origin_, std::move(path)};
}

JsonField JsonField::operator[](Index position) const {
  if (position >= list_size()) fail(fmt::format("a list of at least {} entries", position + 1));
  return {value_->at(position), origin_, fmt::format("{}[{}]", key_, position)};
}

const Json& JsonField::object() const {
  if (!value_->is_object()) fail("an object");
  return *value_;
}

Index JsonField::list_size() const {
  if (!value_->is_array()) fail("a list");
  return static_cast<Index>(value_->size());
}

Index JsonField::integer(Index least, Index most) const {
  const bool wraps = value_->is_number_unsigned() && value_->get<Index>() < 0;
  if (!value_->is_number_integer() || wraps || value_->get<Index>() < least ||
      value_->get<Index>() > most) {
    fail(fmt::format("an integer from {} to {}", least, most));
  }
  return value_->get<Index>();
}

double JsonField::number() const {
  if (!value_->is_number()) fail("a number");
  return value_->get<double>();
}

bool JsonField::boolean(std::string_view expected) const {
  if (!value_->is_boolean()) fail(expected);
  return value_->get<bool>();
}

std::string JsonField::string() const {
  if (!value_->is_string()) fail("a string");
  return value_->get<std::string>();
}

Index JsonField::one_of(const std::vector<std::string>& words, std::string_view expected) const {
  const auto found = value_->is_string() ? std::ranges::find(words, string()) : words.end();
  if (found != words.end()) return found - words.begin();
  if (!expected.empty()) fail(expected);
  fail(fmt::format("{}{}", words.size() > 1 ? "one of " : "", fmt::join(words, ", ")));
}

void JsonField::allow_keys(const std::vector<std::string>& known) const {
  for (const auto& [key, ignored] : object().items()) {
    if (std::ranges::count(known, key) > 0) continue;
    throw InputError("{}: the key {} is unknown; the nearest valid one is {}", origin_,
                     Json(path_to(key)).dump(), path_to(nearest_spelling(key, known)));
  }
}

void JsonField::require_format(std::string_view format, Index version) const {
  (*this)["format"].one_of({std::string(format)});
  const JsonField found = (*this)["version"];
  if (found.value() != version)
    found.fail(fmt::format("{}; a later step5 may have written it", version));
}

void JsonField::fail(std::string_view expected) const {
  std::string found = value_->dump(-1, ' ', true);
  if (found.size() > 60) {
    found = value_->is_array() ? fmt::format("a list of {} entries", value_->size())
                               : found.substr(0, 57) + "...";
  }
  throw InputError("{}: {} is {}, expected {}", origin_, key_.empty() ? "the top level" : key_,
                   found, expected);
}

}  // namespace step5
