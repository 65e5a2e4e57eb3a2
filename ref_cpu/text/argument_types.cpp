#include "ref_cpu/text/argument_types.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"

namespace step5::text {
namespace {

using Kind = Value::Kind;
using Kinds = std::set<Kind>;

/// JSON Schema's names, and the Python ones that schemas are often written with.
constexpr std::pair<std::string_view, Kind> type_names[] = {
    {"null", Kind::null},       {"boolean", Kind::boolean}, {"bool", Kind::boolean},
    {"integer", Kind::integer}, {"int", Kind::integer},     {"number", Kind::real},
    {"float", Kind::real},      {"string", Kind::string},   {"str", Kind::string},
    {"array", Kind::array},     {"list", Kind::array},      {"object", Kind::object},
    {"dict", Kind::object}};

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

/// The kinds that `schema` names itself, leaving its alternatives aside.
void add_own_kinds(const Value& schema, Kinds& kinds) {
  const auto add_named = [&](const Value& type) {
    const std::string spelled = lowercase(type.text);
    for (const auto& [name, kind] : type_names) {
      if (name == spelled) kinds.insert(kind);
    }
  };
  if (const Value* type = schema.find("type")) {
    add_named(*type);
    std::ranges::for_each(type->items, add_named);
  } else if (const Value* choices = schema.find("enum")) {
    for (const Value& choice : choices->items) kinds.insert(choice.kind);
  } else if (const Value* only = schema.find("const")) {
    kinds.insert(only->kind);
  }
}

/// Follows references and alternatives. Many parameters may lead into one long chain of them.
class SchemaWalker {
 public:
  Kinds kinds_of(const Value& property, const Value& root) {
    Kinds kinds;
    std::set<const Value*> seen;  // references may form a cycle
    for (std::vector<const Value*> pending{&property}; !pending.empty();) {
      const Value* schema = pending.back();
      pending.pop_back();
      if (schema == nullptr || !seen.insert(schema).second) continue;
      count_steps(*schema);
      add_own_kinds(*schema, kinds);
      if (const Value* link = schema->find("$ref")) pending.push_back(resolve(link->text, root));
      for (const std::string_view key : {"anyOf", "oneOf", "allOf"}) {
        if (const Value* alternatives = schema->find(key)) {
          for (const Value& alternative : alternatives->items) pending.push_back(&alternative);
        }
      }
    }
    return kinds;
  }

 private:
  void count_steps(const Value& schema) {
    for (const Value& member : schema.items) steps_ += 1 + std::ssize(member.items);
    if (steps_ <= limits::schema_steps) return;
    throw InputError(
        "the tools' schemas are too tangled, expected to find all parameters' types in at most {} "
        "steps",
        limits::schema_steps);
  }

  /// For a reference such as "#/$defs/Size". Null if it leads nowhere.
  const Value* resolve(std::string_view reference, const Value& root) {
    if (!reference.starts_with('#')) return nullptr;
    const Value* target = &root;
    for (std::size_t at = 1; target != nullptr && at < reference.size();) {
      const std::size_t end = std::min(reference.find('/', at + 1), reference.size());
      target = member_of(*target, reference.substr(at + 1, end - at - 1));
      at = end;
    }
    return target;
  }

  const Value* member_of(const Value& object, std::string_view key) {
    const auto [entry, is_new] = members_.try_emplace(&object);
    for (std::size_t i = 0; is_new && i < object.keys.size(); ++i) {
      entry->second.emplace(object.keys[i], &object.items[i]);
    }
    return entry->second[key];
  }

  std::map<const Value*, std::map<std::string_view, const Value*>> members_;
  Index steps_ = 0;
};

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
  return text.substr(0, text.find_last_not_of(space) + 1);
}

/// Of any length, with an optional sign and leading zeros.
std::optional<Value> as_integer(std::string_view word) {
  const bool negative = word.starts_with('-');
  if (negative || word.starts_with('+')) word.remove_prefix(1);
  if (word.empty() || word.find_first_not_of("0123456789") != word.npos) return std::nullopt;
  const std::size_t first = word.find_first_not_of('0');
  if (first == word.npos) return Value::integer(0);
  return Value{Kind::integer, std::string(negative ? "-" : "").append(word.substr(first))};
}

std::optional<Value> as_real(std::string_view word) {
  if (word.starts_with('+') && !word.starts_with("+-")) word.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
  if (error != std::errc() || end != word.end() || !std::isfinite(number)) return std::nullopt;
  return Value::real(number);
}

std::optional<Value> as_boolean(std::string_view word) {
  const std::string lower = lowercase(word);
  if (lower == "true" || lower == "1") return Value::boolean(true);
  if (lower == "false" || lower == "0") return Value::boolean(false);
  return std::nullopt;
}

/// Tries the kinds in a fixed order, whatever the schema's, and `string` last.
Value convert_to(const Kinds& kinds, std::string_view text) {
  if (kinds.empty() || kinds == Kinds{Kind::string}) return Value::string(text);
  if (text == "null" || (text == "None" && kinds.contains(Kind::null))) return {};

  const std::string_view word = trimmed(text);
  std::optional<Value> value;
  if (kinds.contains(Kind::integer) || kinds.contains(Kind::real)) value = as_integer(word);
  if (!value && kinds.contains(Kind::real)) value = as_real(word);
  if (!value && kinds.contains(Kind::boolean)) value = as_boolean(word);
  if (value) return *value;

  value = try_read_json(text);
  const bool is_container = value && (value->kind == Kind::array || value->kind == Kind::object);
  const bool fits = is_container && kinds.contains(value->kind);
  return fits || (value && !kinds.contains(Kind::string)) ? *value : Value::string(text);
}

}  // namespace

ArgumentTypes::ArgumentTypes(const std::vector<Value>& tools) {
  SchemaWalker walker;
  for (const Value& tool : tools) {
    const Value* wrapped = tool.find("function");
    const Value& function = wrapped != nullptr ? *wrapped : tool;
    const Value* name = function.find("name");
    const Value* parameters = function.find("parameters");
    const Value* properties = parameters != nullptr ? parameters->find("properties") : nullptr;
    if (name == nullptr || properties == nullptr) continue;
    for (std::size_t i = 0; i < properties->keys.size(); ++i) {
      kinds_.try_emplace({name->text, properties->keys[i]},
                         walker.kinds_of(properties->items[i], *parameters));
    }
  }
}

Value ArgumentTypes::convert(const std::string& function, const std::string& key,
                             std::string_view text) const {
  const auto declared = kinds_.find({function, key});
  return declared == kinds_.end() ? Value::string(text) : convert_to(declared->second, text);
}

}  // namespace step5::text
