#include <fmt/format.h>

#include "conformance/profile/profile.hpp"
#include "conformance/profile/vocabulary.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/base/spelling.hpp"
#include "ref_cpu/base/whole_input.hpp"
#include "ref_cpu/formats/ggml.hpp"

namespace step5 {
namespace {

using Words = std::vector<std::string>;

class ProfileReader {
 public:
  Profile read(const JsonField& top) {
    top.allow_keys(
        with_declarations({"format", "version", "name", "notes", "logits", "either", "by_layer"}));
    if (top.has("format")) top["format"].one_of({std::string(profile_file::format_name)});
    if (top.has("version")) top["version"].integer(1, profile_file::version);
    if (top.has("name")) profile_.name = printable(top["name"].string());
    if (top.has("logits")) profile_.logits = top["logits"].integer(1, limits::count);
    read_declarations(top);

    Profile whole = profile_;
    for (Index i = 0; top.has("by_layer") && i < entries_in(top["by_layer"]); ++i) {
      const JsonField entry = top["by_layer"][i];
      entry.allow_keys(with_declarations({"layers"}));
      whole.by_layer.push_back(changed_by(entry));
      whole.by_layer.back().layers = read_layers(entry["layers"]);
    }
    for (Index i = 0; top.has("either") && i < entries_in(top["either"]); ++i) {
      top["either"][i].allow_keys(with_declarations({}));
      whole.either.push_back(changed_by(top["either"][i]));
    }
    return whole;
  }

 private:
  inline static const Words wide_types{"bf16", "f16", "f32"};

  static Words with_declarations(Words keys) {
    keys.insert(keys.end(), {"activations", "indexer", "taps", "cache", "queries", "attention",
                             "product_inputs", "inputs_by_weights", "all_reduce", "rope_angles",
                             "region_ties", "accept"});
    return keys;
  }

  static Index entries_in(const JsonField& list) {
    if (list.list_size() > limits::profile_entries)
      list.fail(fmt::format("at most {} entries", limits::profile_entries));
    return list.list_size();
  }

  /// Each key replaces all that the profile had under it.
  void read_declarations(const JsonField& field) {
    if (field.has("activations")) profile_.activations = format(field["activations"], wide_types);
    if (field.has("indexer"))
      profile_.indexer = format(field["indexer"], {"e4m3", "bf16", "f16", "f32"});
    if (field.has("taps")) read_tap_types(field["taps"]);
    if (field.has("cache")) read_cache(field["cache"]);
    if (field.has("queries")) profile_.queries = coding(field["queries"]);
    if (field.has("attention")) read_attention(field["attention"]);
    if (field.has("product_inputs")) read_product_inputs(field["product_inputs"]);
    if (field.has("inputs_by_weights")) read_inputs_by_weights(field["inputs_by_weights"]);
    if (field.has("all_reduce")) read_all_reduce(field["all_reduce"]);
    if (field.has("rope_angles"))
      profile_.iterates_rope = field["rope_angles"].one_of({"direct", "iterated"}) == 1;
    if (field.has("region_ties"))
      profile_.has_free_ties = field["region_ties"].one_of({"lower", "any"}) == 1;
    if (field.has("accept")) read_accepted(field["accept"]);
  }

  Profile changed_by(const JsonField& entry) const {
    ProfileReader other = *this;
    other.read_declarations(entry);
    return other.profile_;
  }

  static Positions read_layers(const JsonField& list) {
    std::set<Index> layers;
    for (Index i = 0; i < list.list_size(); ++i) layers.insert(list[i].integer(0, limits::parts));
    return {layers.begin(), layers.end()};
  }

  void read_attention(const JsonField& field) {
    field.allow_keys({"weights", "accumulator"});
    profile_.attention_weights =
        field.has("weights") ? format(field["weights"], {"bf16", "f16", "e4m3"}) : oracle::bf16;
    profile_.attention_accumulator =
        field.has("accumulator") ? format(field["accumulator"], wide_types) : oracle::f32;
  }

  void read_inputs_by_weights(const JsonField& field) {
    Words formats{"FP8", "NVFP4"};
    for (const GgmlType& type : ggml_types()) formats.emplace_back(type.name);
    field.allow_keys(formats);
    profile_.inputs_by_weights.clear();
    for (const std::string& name : formats) {
      if (field.has(name)) profile_.inputs_by_weights[name] = coding(field[name], true);
    }
  }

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

  static oracle::Coding coding(const JsonField& field, bool is_of_product = false) {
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
      const Json& value = field["global_scale"].value();
      if (is_of_product && (value == "input_scale" || value == "largest_input_scale")) {
        result.stored_scale =
            value == "input_scale" ? oracle::StoredScale::own : oracle::StoredScale::largest;
        result.global_scale = 1.0F;
      } else {
        result.global_scale = global_scale(field["global_scale"]);
      }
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
    if (result.fit != oracle::ScaleFit::peak &&
        (result.global_scale != 1.0F || result.stored_scale != oracle::StoredScale::none))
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
    profile_.tap_types.clear();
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
    profile_.keys = profile_.values = {};
    if (field.has("keys")) profile_.keys = coding(field["keys"]);
    if (field.has("values")) profile_.values = coding(field["values"]);
  }

  /// A group overrides "all", and a single tap its group.
  void read_product_inputs(const JsonField& field) {
    profile_.product_inputs.clear();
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
      if (field.value() != "default") profile_.product_inputs[tap] = coding(field, true);
    }
  }

  void read_all_reduce(const JsonField& field) {
    field.allow_keys({"type", "ranks"});
    profile_.all_reduce = {format(field["type"], wide_types), field["ranks"].integer(2, 64)};
  }

  void read_accepted(const JsonField& list) {
    profile_.accepted.clear();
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
  static const std::map<std::string, std::string_view> shipped{
#include "shipped_profiles.inc"
  };
  // A folder of that name is likelier to be the engine's source than a profile.
  if (shipped.contains(path) && !std::filesystem::is_regular_file(path))
    return parse_profile(shipped.at(path), path);
  if (!path.has_parent_path() && path.extension() != ".json" && !std::filesystem::exists(path)) {
    Words names;
    for (const auto& [name, text] : shipped) names.push_back(name);
    throw InputError("{}: no such file, expected a profile's file or one of {}", path.string(),
                     fmt::join(names, ", "));
  }
  Profile profile = parse_profile(read_document(path), path.string());
  if (profile.name.empty()) profile.name = printable(path.filename().string());
  return profile;
}

}  // namespace step5
