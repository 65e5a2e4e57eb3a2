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

OrderedJson departures(const Profile& profile) {
  OrderedJson json = OrderedJson::object();
  if (profile.activations != oracle::bf16) json["activations"] = format_word(profile.activations);
  if (profile.indexer != oracle::e4m3) json["indexer"] = format_word(profile.indexer);
  for (const auto& [tap, format] : profile.tap_types)
    json["taps"][name_of(tap)] = format_word(format);
  if (profile.keys != profile.values) {
    json["cache"] = {{"keys", coding_json(profile.keys)}, {"values", coding_json(profile.values)}};
  } else if (!profile.keys.is_none()) {
    json["cache"] = coding_json(profile.keys);
  }
  if (!profile.queries.is_none()) json["queries"] = coding_json(profile.queries);
  if (!profile.product_inputs.empty()) json["product_inputs"] = product_inputs_json(profile);
  if (const auto& [format, ranks] = profile.all_reduce; format != oracle::f32) {
    json["all_reduce"] = {{"type", format_word(format)}, {"ranks", ranks}};
  }
  for (const Accepted& accepted : profile.accepted) json["accept"].push_back(accepted.fault->id);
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
    std::string& line = lines.emplace_back(key + ": ");
    for (const char c : value.dump()) {
      if (c != '"') line += c;
      if (c == ':' || c == ',') line += ' ';
    }
  }
  return lines;
}

}  // namespace step5
