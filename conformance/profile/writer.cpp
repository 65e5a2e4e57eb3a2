#include "conformance/profile/profile.hpp"
#include "conformance/profile/vocabulary.hpp"
#include "ref_cpu/base/json.hpp"

namespace step5 {
namespace {

using oracle::Coding;
using InputCoding = std::optional<Coding>;

std::string_view format_word(oracle::Format format) {
  return std::ranges::find(profile_file::formats, format, &profile_file::NamedFormat::format)->name;
}

OrderedJson coding_json(const InputCoding& coding) {
  if (!coding) return "default";
  // A name is used whole, but int8 with an F16 scale is spelled as in the first release.
  const auto* whole = std::ranges::find(profile_file::codings, coding->rotated(0),
                                        &profile_file::NamedCoding::coding);
  const bool is_named = whole != profile_file::codings.end() && *coding != oracle::q8_0_blocks;
  const auto& [name, plain] =
      is_named ? *whole : *std::ranges::find_if(profile_file::codings, [&](const auto& named) {
        return named.coding.codes == coding->codes &&
               (named.coding.block == 0) == (coding->block == 0);
      });
  if (plain == *coding) return name;
  OrderedJson json{{"type", name}};
  if (coding->block != 0 && !is_named) {
    json["block"] =
        coding->block == oracle::whole_row ? OrderedJson("row") : OrderedJson(coding->block);
  }
  if (coding->fit != plain.fit)
    json["fit"] = profile_file::scale_fits.at(static_cast<std::size_t>(coding->fit));
  if (coding->hadamard != 0) json["hadamard"] = coding->hadamard;
  const bool has_scale_type = !coding->has_power_scales();
  if (has_scale_type && coding->scale != plain.scale) json["scale"] = format_word(coding->scale);
  if (has_scale_type && coding->codes_follow_rounding != plain.codes_follow_rounding) {
    json["scale_rounded_first"] = coding->codes_follow_rounding;
  }
  if (coding->global_scale != plain.global_scale) {
    json["global_scale"] = coding->global_scale ? OrderedJson(*coding->global_scale) : "row";
  }
  if (coding->stored_scale != oracle::StoredScale::none) {
    json["global_scale"] =
        coding->stored_scale == oracle::StoredScale::own ? "input_scale" : "largest_input_scale";
  }
  return json;
}

/// Each group is given what most of its taps have, and then each tap what it still lacks.
OrderedJson product_inputs_json(const Profile& profile) {
  const auto wanted = [&](Tap tap) {
    return profile.product_inputs.contains(tap) ? InputCoding(profile.product_inputs.at(tap))
                                                : InputCoding();
  };
  std::vector<ProductGroup> scopes = product_groups();
  for (const Tap tap : product_taps()) scopes.push_back({name_of(tap), {tap}});

  OrderedJson json = OrderedJson::object();
  std::map<Tap, InputCoding> so_far;
  for (const auto& [name, members] : scopes) {
    const std::vector<Tap>& taps = members;
    const Tap typical = std::ranges::max(
        taps, {}, [&](Tap tap) { return std::ranges::count(taps, wanted(tap), wanted); });
    if (so_far[typical] == wanted(typical)) continue;
    json[name] = coding_json(wanted(typical));
    for (const Tap tap : taps) so_far[tap] = wanted(typical);
  }
  return json;
}

/// Every key that an entry of `either` may have.
OrderedJson all_declarations(const Profile& profile) {
  OrderedJson json{{"activations", format_word(profile.activations)},
                   {"indexer", format_word(profile.indexer)},
                   {"taps", OrderedJson::object()}};
  for (const auto& [tap, format] : profile.tap_types)
    json["taps"][name_of(tap)] = format_word(format);
  json["cache"] = profile.keys == profile.values
                      ? coding_json(profile.keys)
                      : OrderedJson{{"keys", coding_json(profile.keys)},
                                    {"values", coding_json(profile.values)}};
  json["queries"] = coding_json(profile.queries);
  json["attention"] = OrderedJson::object();
  if (profile.attention_weights != oracle::bf16)
    json["attention"]["weights"] = format_word(profile.attention_weights);
  if (profile.attention_accumulator != oracle::f32)
    json["attention"]["accumulator"] = format_word(profile.attention_accumulator);
  json["product_inputs"] = product_inputs_json(profile);
  json["inputs_by_weights"] = OrderedJson::object();
  for (const auto& [format, coding] : profile.inputs_by_weights)
    json["inputs_by_weights"][format] = coding_json(coding);
  const auto& [format, ranks] = profile.all_reduce;
  json["all_reduce"] = {{"type", format_word(format)},
                        {"ranks", format == oracle::f32 ? 2 : ranks}};
  json["rope_angles"] = profile.iterates_rope ? "iterated" : "direct";
  json["region_ties"] = profile.has_free_ties ? "any" : "lower";
  json["accept"] = OrderedJson::array();
  for (const Accepted& accepted : profile.accepted) json["accept"].push_back(accepted.fault->id);
  return json;
}

OrderedJson differences(const Profile& profile, const Profile& from) {
  const OrderedJson ours = all_declarations(profile);
  const OrderedJson theirs = all_declarations(from);
  OrderedJson json = OrderedJson::object();
  if (!profile.layers.empty()) json["layers"] = profile.layers;
  for (const auto& [key, value] : ours.items()) {
    if (value != theirs.at(key)) json[key] = value;
  }
  return json;
}

OrderedJson departures(const Profile& profile) {
  OrderedJson json = differences(profile, {});
  if (profile.logits > 0) json["logits"] = profile.logits;
  for (const Profile& rule : profile.by_layer)
    json["by_layer"].push_back(differences(rule, profile));
  for (const Profile& other : profile.either) json["either"].push_back(differences(other, profile));
  return json;
}

}  // namespace

std::string profile_text(const Profile& profile) {
  OrderedJson json{{"format", profile_file::format_name}, {"version", profile_file::version}};
  if (!profile.name.empty()) json["name"] = profile.name;
  json.update(departures(profile));
  return to_text(json);
}

std::vector<std::string> declarations(const Profile& profile) {
  std::vector<std::string> lines;
  const OrderedJson json = departures(profile);
  for (const auto& [key, value] : json.items()) {
    const bool has_entries = key == "either" || key == "by_layer";
    for (const OrderedJson& entry : has_entries ? value : OrderedJson::array({value})) {
      std::string& line = lines.emplace_back(key + ": ");
      for (const char c : entry.dump()) {
        if (c != '"') line += c;
        if (c == ':' || c == ',') line += ' ';
      }
    }
  }
  return lines;
}

}  // namespace step5
