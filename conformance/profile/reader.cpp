#include "conformance/profile/profile.hpp"
#include "conformance/profile/vocabulary.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/spelling.hpp"
#include "ref_cpu/base/whole_input.hpp"

namespace step5 {
namespace {

using Words = std::vector<std::string>;

class ProfileReader {
 public:
  Profile read(const JsonField& top) {
    top.allow_keys({"format", "version", "name", "notes", "activations", "indexer", "taps", "cache",
                    "queries", "product_inputs", "all_reduce", "accept"});
    if (top.has("format")) top["format"].one_of({std::string(profile_file::format_name)});
    if (top.has("version")) top["version"].integer(1, profile_file::version);
    if (top.has("name")) profile_.name = printable(top["name"].string());
    if (top.has("activations")) profile_.activations = format(top["activations"], wide_types);
    if (top.has("indexer"))
      profile_.indexer = format(top["indexer"], {"e4m3", "bf16", "f16", "f32"});
    if (top.has("taps")) read_tap_types(top["taps"]);
    if (top.has("cache")) read_cache(top["cache"]);
    if (top.has("queries")) profile_.queries = coding(top["queries"]);
    if (top.has("product_inputs")) read_product_inputs(top["product_inputs"]);
    if (top.has("all_reduce")) read_all_reduce(top["all_reduce"]);
    if (top.has("accept")) read_accepted(top["accept"]);
    return profile_;
  }

 private:
  inline static const Words wide_types{"bf16", "f16", "f32"};

  static oracle::Format format(const JsonField& field, const Words& allowed) {
    return std::ranges::find(profile_file::formats, allowed[field.one_of(allowed)],
                             &profile_file::NamedFormat::name)
        ->format;
  }

  static oracle::Coding named_coding(const JsonField& field) {
    Words names;
    for (const auto& [name, coding] : profile_file::codings) names.emplace_back(name);
    return profile_file::codings[field.one_of(names)].coding;
  }

  static oracle::Coding coding(const JsonField& field) {
    if (!field.value().is_object()) return named_coding(field);
    field.allow_keys(
        {"type", "block", "scale", "scale_rounded_first", "global_scale", "fit", "hadamard"});
    oracle::Coding result = named_coding(field["type"]);
    for (const std::string key : {"block", "scale", "scale_rounded_first", "fit"}) {
      if (field.has(key) && result.block == 0)
        field["type"].fail("a type with blocks, such as int8, fp8 or nvfp4, to go with " + key);
    }
    if (field.has("block")) {
      result.block =
          field["block"].value() == "row" ? oracle::whole_row : field["block"].integer(1, 1 << 18);
    }
    if (field.has("scale")) result.scale = format(field["scale"], {"f32", "f16", "bf16", "e4m3"});
    if (field.has("scale_rounded_first")) {
      result.codes_follow_rounding = field["scale_rounded_first"].boolean();
    }
    if (field.has("global_scale")) {
      if (result.is_none()) field["type"].fail("a narrow type, to go with global_scale");
      result.global_scale = global_scale(field["global_scale"]);
    }
    if (!result.global_scale && result.scale != oracle::e4m3) {
      field.fail("e4m3 block scales, or a number as global_scale");
    }
    if (field.has("fit")) result.fit = scale_fit(field["fit"], result.codes);
    if (result.has_power_scales()) {
      if (field.has("scale") || field.has("scale_rounded_first"))
        field.fail("neither scale nor scale_rounded_first, to go with powers of two");
      result.scale = oracle::f32;
      result.codes_follow_rounding = true;  // the other way is the fault fp8-scale-rounded-up
    }
    if (result.fit != oracle::ScaleFit::peak && result.global_scale != 1.0F)
      field.fail("a global_scale of 1, to go with this fit");
    if (field.has("hadamard")) {
      if (result.is_none()) field["type"].fail("a narrow type, to go with hadamard");
      result.hadamard = field["hadamard"].integer(2, 1 << 12);
      if (!std::has_single_bit(static_cast<std::size_t>(result.hadamard)))
        field["hadamard"].fail("a power of two");
    }
    return result;
  }

  static oracle::ScaleFit scale_fit(const JsonField& field, oracle::Format codes) {
    Words names(profile_file::scale_fits.begin(), profile_file::scale_fits.end());
    if (codes == oracle::e4m3 || codes == oracle::e2m1)
      names.resize(static_cast<std::size_t>(oracle::ScaleFit::signed_peak));
    return static_cast<oracle::ScaleFit>(field.one_of(names));
  }

  static std::optional<float> global_scale(const JsonField& field) {
    if (field.value() == "row") return std::nullopt;
    const auto scale = static_cast<float>(field.value().is_number() ? field.number() : 0);
    if (!std::isnormal(scale) || scale < 0) field.fail("a positive number, or \"row\"");
    return scale;
  }

  void read_tap_types(const JsonField& field) {
    std::map<std::string, Tap> taps;
    Words names;
    for (const Tap tap : every_tap()) {
      if (is_float(type_of(tap))) taps[names.emplace_back(name_of(tap))] = tap;
    }
    field.allow_keys(names);
    for (const auto& [name, tap] : taps) {
      if (field.has(name)) profile_.tap_types[tap] = format(field[name], wide_types);
    }
  }

  void read_cache(const JsonField& field) {
    if (!field.value().is_object() || field.has("type")) {
      profile_.keys = profile_.values = coding(field);
      return;
    }
    field.allow_keys({"type", "keys", "values"});
    if (field.has("keys")) profile_.keys = coding(field["keys"]);
    if (field.has("values")) profile_.values = coding(field["values"]);
  }

  /// A group overrides "all", and a single tap its group.
  void read_product_inputs(const JsonField& field) {
    std::vector<ProductGroup> scopes = product_groups();
    if (!field.value().is_object() || field.has("type")) {
      return set_inputs(scopes.front().taps, field);
    }
    for (const Tap tap : product_taps()) scopes.push_back({name_of(tap), {tap}});
    Words names;
    for (const ProductGroup& scope : scopes) names.emplace_back(scope.name);
    field.allow_keys(names);
    for (const ProductGroup& scope : scopes) {
      const std::string key(scope.name);
      if (field.has(key)) set_inputs(scope.taps, field[key]);
    }
  }

  void set_inputs(const std::vector<Tap>& taps, const JsonField& field) {
    for (const Tap tap : taps) {
      profile_.product_inputs.erase(tap);
      if (field.value() != "default") profile_.product_inputs[tap] = coding(field);
    }
  }

  void read_all_reduce(const JsonField& field) {
    field.allow_keys({"type", "ranks"});
    profile_.all_reduce = {format(field["type"], wide_types), field["ranks"].integer(2, 64)};
  }

  void read_accepted(const JsonField& list) {
    Words ids;
    for (const Fault& fault : catalogue()) ids.emplace_back(fault.id);
    for (Index i = 0; i < list.list_size(); ++i) {
      const std::string id = list[i].string();
      if (std::ranges::count(ids, id) == 0) {
        list[i].fail("a fault's id, such as " + nearest_spelling(id, ids));
      }
      const Fault& fault = fault_named(id);
      if (std::ranges::count(profile_.accepted, &fault, &Accepted::fault) > 0) continue;
      profile_.accepted.push_back({&fault, &fault.variants.front()});
    }
  }

  Profile profile_;
};

}  // namespace

Profile parse_profile(std::string_view text, const std::string& origin) {
  const Json json = parse_json_object(text, origin);
  return ProfileReader().read(JsonField(json, origin));
}

Profile read_profile(const Path& path) {
  Profile profile = parse_profile(read_document(path), path.string());
  if (profile.name.empty()) profile.name = printable(path.filename().string());
  return profile;
}

}  // namespace step5
