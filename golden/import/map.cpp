#include "golden/import/map.hpp"

#include <algorithm>

#include "golden/region_alias.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/base/spelling.hpp"
#include "ref_cpu/model/positions.hpp"

namespace step5::dumps {
namespace {

constexpr Index map_version = 1;

using Words = std::vector<std::string>;

const Words source_keys{"file",  "tensor",    "dtype", "offset",
                        "shape", "transpose", "ranks", "round"};
const Words rule_keys{"to", "split", "block", "copied", "plus", "positions", "optional"};

/// Any object of a map may have a comment.
void allow_keys(const JsonField& field, Words known, const Words& more = {}) {
  known.insert(known.end(), more.begin(), more.end());
  known.emplace_back("comment");
  field.allow_keys(known);
}

std::vector<Index> integer_list(const JsonField& field, Index least) {
  std::vector<Index> list(field.list_size());
  for (Index i = 0; i < std::ssize(list); ++i) list[i] = field[i].integer(least, INT32_MAX);
  return list;
}

/// Sizes, or an order of axes.
std::vector<Index> axis_list(const JsonField& field, Index least) {
  if (field.list_size() > limits::axes) field.fail(fmt::format("at most {} axes", limits::axes));
  return integer_list(field, least);
}

Shape parse_shape(const JsonField& field) {
  Shape shape = axis_list(field, -1);
  if (std::ranges::count(shape, -1) > 1 || std::ranges::count(shape, 0) > 0) {
    field.fail("positive sizes, and at most one -1");
  }
  Index room = limits::elements;
  for (const Index axis : shape) room /= std::abs(axis);
  if (room == 0) field.fail(fmt::format("at most {} elements", limits::elements));
  return shape;
}

NamePattern pattern_of(const JsonField& field) {
  const auto is_hole = [](char c) { return c == '{' || c == '*'; };
  if (std::ranges::count_if(field.string(), is_hole) > limits::pattern_holes) {
    field.fail(fmt::format("at most {} placeholders and stars", limits::pattern_holes));
  }
  const std::optional<NamePattern> pattern = NamePattern::parse(field.string());
  if (!pattern)
    field.fail("a name whose placeholders are {layer}, {rank}, {step} or such as {layer+1}");
  return *pattern;
}

void parse_layout(const JsonField& field, Source& source) {
  if (field.has("dtype")) {
    source.type = dtype_named(field["dtype"].string());
    if (!source.type) field["dtype"].fail("a type such as F32, F16, BF16, F8_E4M3 or I32");
  }
  if (field.has("offset")) source.offset = field["offset"].integer(0, INT64_MAX);
  if (field.has("shape")) source.shape = parse_shape(field["shape"]);
  if (!field.has("transpose")) return;
  const JsonField transpose = field["transpose"];
  if (!transpose.value().is_array()) {
    source.exchanges_axes = transpose.boolean("true, or an order of axes such as [1, 0, 2]");
    return;
  }
  source.axis_order = axis_list(transpose, 0);
  if (!std::ranges::is_permutation(source.axis_order, position_range(0, transpose.list_size()))) {
    transpose.fail("each axis once, such as [1, 0, 2]");
  }
}

/// A source that names only a tensor is in the same files as `beside`.
Source parse_source(const JsonField& field, const std::string& origin, const Source& beside) {
  Source source{origin};
  if (field.has("file")) source.file = pattern_of(field["file"]);
  if (field.has("tensor")) source.tensor = pattern_of(field["tensor"]);
  if (!source.file && source.tensor) source.file = beside.file;
  if (!source.file && !source.tensor) field.fail("a file, a tensor or both");
  parse_layout(field, source);
  if (field.has("ranks")) {
    if (!source.has(rank_number))
      field["ranks"].fail("no such key without {rank} in the file or tensor");
    source.ranks = static_cast<RankMode>(field["ranks"].one_of({"join", "add", "same", "rows"}));
  }
  if (field.has("round")) {
    field["round"].one_of({"F32", "BF16", "F16"});
    source.round = dtype_named(field["round"].string());
  }
  return source;
}

/// Tokens and positions. A string is a file.
Source parse_id_source(const JsonField& field, const std::string& origin, const Source& beside) {
  if (field.value().is_string()) return {origin, pattern_of(field)};
  allow_keys(field, {"file", "tensor", "dtype", "offset"});
  return parse_source(field, origin, beside);
}

Target parse_target(const JsonField& field, const Source& source) {
  constexpr std::string_view any_layer = "layers.{layer}.";
  std::string name = field.string();
  if (name.starts_with(any_layer)) name.erase(0, any_layer.size());
  const bool plain = resolve_region_alias(name);

  const std::optional<TapId> fixed = parse_tap(name);
  const std::optional<TapId> id = fixed ? fixed : parse_tap("layers.0." + name);
  if (!id) {
    Words taps{"region_ids"};
    for (const Tap tap : every_tap()) {
      if (!is_move(tap) && !is_in_tower(tap)) taps.emplace_back(name_of(tap));
    }
    field.fail(fmt::format("a tap, alone or after layers.N.; the nearest is {}",
                           nearest_spelling(name.substr(name.rfind('.') + 1), taps)));
  }
  if (fixed.has_value() == source.has(layer_number)) {
    field.fail(fixed ? "a tap of any layer, since the source has {layer}"
                     : "layers.N. before the tap, or {layer} in the file or tensor");
  }
  return {id->tap, fixed ? std::optional(id->layer) : std::nullopt, plain};
}

Placement parse_placement(const JsonField& field, const Source& source) {
  using Kind = Placement::Kind;
  if (field.value().is_array()) return {Kind::listed, integer_list(field, 0)};
  if (field.value().is_object())
    return {Kind::dumped, {}, parse_id_source(field, source.origin + ".positions", source)};
  constexpr std::array named{Kind::first, Kind::last, Kind::before_last};
  return {named.at(field.one_of({"first", "last", "before-last"},
                                "first, last, before-last, a list, or a file or tensor"))};
}

void parse_targets(const JsonField& field, Rule& rule) {
  const JsonField to = field["to"];
  const bool is_list = to.value().is_array();
  if (is_list && to.list_size() > limits::fused_taps) {
    to.fail(fmt::format("at most {} taps", limits::fused_taps));
  }
  for (Index i = 0; i < (is_list ? to.list_size() : 1); ++i) {
    const Target target = parse_target(is_list ? to[i] : to, rule.source);
    if (std::ranges::count(rule.targets, target) > 0) to.fail("each tap once");
    rule.targets.push_back(target);
  }
  if (rule.targets.empty()) to.fail("a tap, or the taps of a fused tensor");
  for (Index i = 0; field.has("copied") && i < field["copied"].list_size(); ++i) {
    const auto copied =
        std::ranges::find(rule.targets, parse_target(field["copied"][i], rule.source));
    if (copied == rule.targets.end()) field["copied"][i].fail("one of the taps in `to`, once");
    copied->is_copied = true;
  }
  if (field.has("split")) {
    if (rule.targets.size() == 1) field["split"].fail("no such key when `to` is one tap");
    rule.interleaved = field["split"].one_of({"concatenated", "interleaved"}) == 1;
  }
  if (field.has("block")) {
    if (!rule.interleaved) field["block"].fail("no such key unless split is interleaved");
    rule.block = field["block"].integer(1, INT32_MAX);
  }
}

Source parse_addend(const JsonField& field, const std::string& origin, const Source& beside,
                    const Words& more_keys) {
  allow_keys(field, source_keys, more_keys);
  Source source = parse_source(field, origin, beside);
  if (source.has(rank_number) && !field.has("ranks")) {
    throw InputError("{} has {{rank}} and no key ranks, expected join, add, same or rows", origin);
  }
  return source;
}

Rule parse_rule(const JsonField& field, const std::string& origin, const Source& top) {
  Rule rule{parse_addend(field, origin, top, rule_keys)};
  parse_targets(field, rule);
  if (rule.source.round && rule.source.ranks != RankMode::add) {
    field["round"].fail("no such key unless ranks is add; the sum with plus has its own");
  }
  if (field.has("plus")) {
    rule.plus = parse_addend(field["plus"], origin + ".plus", rule.source, {});
    if (rule.plus->has(layer_number) != rule.source.has(layer_number))
      field["plus"].fail("{layer} in both addends or in neither");
  }
  if (field.has("positions")) rule.placement = parse_placement(field["positions"], rule.source);
  if (field.has("optional")) rule.optional = field["optional"].boolean();
  return rule;
}

}  // namespace

bool Source::has(Placeholder placeholder) const {
  return (file && file->has(placeholder)) || (tensor && tensor->has(placeholder));
}

std::string Source::describe() const {
  if (!tensor) return "file " + printable(file ? file->text() : "");
  return "tensor " + printable(tensor->text()) + (file ? " in " + printable(file->text()) : "");
}

Map parse_map(std::string_view text, const std::string& origin) {
  const Json json = parse_json_object(text, origin);
  const JsonField top(json, origin);
  if (top.has("format")) top["format"].one_of({"step5-import"});
  if (top.has("version") && top["version"].value() != map_version) {
    top["version"].fail(fmt::format("{}; the map may be for a later step5", map_version));
  }
  allow_keys(top, {"format", "version", "file", "tokens", "taps"});

  Map map{origin};
  const Source shared{.file =
                          top.has("file") ? std::optional(pattern_of(top["file"])) : std::nullopt};
  if (top.has("tokens")) map.tokens = parse_id_source(top["tokens"], origin + ": tokens", shared);
  const JsonField taps = top["taps"];
  if (taps.list_size() == 0) taps.fail("at least one rule");
  for (Index i = 0; i < taps.list_size(); ++i) {
    map.rules.push_back(parse_rule(taps[i], fmt::format("{}: taps[{}]", origin, i), shared));
  }
  return map;
}

}  // namespace step5::dumps
