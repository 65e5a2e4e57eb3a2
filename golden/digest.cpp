#include "golden/digest.hpp"

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/whole_input.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5 {
namespace {

constexpr const char* format_name = "step5-digest";

std::string read_hash(const JsonField& field) {
  std::string hash = field.string();
  if (hash.size() != 16 || hash.find_first_not_of("0123456789abcdef") != hash.npos) {
    field.fail("16 hexadecimal digits");
  }
  return hash;
}

}  // namespace

void Digest::add(TapId id, const Hasher& values, const Positions& rows) {
  taps.try_emplace(id, values.hex());
  if (values.saw_non_finite(id.tap == Tap::region_scores)) taps_with_nan.insert(id.name());
  if (!positions) positions.emplace();
  if (rows.empty() || rows.back() + 1 == std::ssize(rows)) return;
  (*positions)[id] = hash_of(std::vector<std::int32_t>(rows.begin(), rows.end()));
}

Digest digest_of_input(std::span<const Token> tokens, const std::optional<ImageInput>& image) {
  if (!image || !image->is_tile()) return {std::ssize(tokens), hash_of(tokens)};
  std::vector<float> pixels = image->values;
  for (float& pixel : pixels) pixel = bf(pixel);
  return {image->side(), hash_of(pixels)};
}

Digest read_digest(const Path& path) {
  const Json json = parse_json_object(read_document(path), path.string());
  const JsonField top(json, path.string());
  top.require_format(format_name, digest_version);

  Digest digest;
  digest.tokens = top["tokens"].integer(1, INT32_MAX);
  digest.tokens_hash = read_hash(top["tokens_hash"]);
  if (top.has("logits_hash")) digest.logits_hash = read_hash(top["logits_hash"]);
  const auto hashes_in = [&](const std::string& key) {
    std::map<TapId, std::string> hashes;
    for (const auto& [name, ignored] : top[key].object().items()) {
      const std::optional<TapId> id = parse_tap(name);
      if (!id)
        throw InputError("{}: {} has {}, expected a tap", path.string(), key, printable(name));
      hashes[*id] = read_hash(top[key][name]);
    }
    return hashes;
  };
  digest.taps = hashes_in("taps");
  if (top.has("positions")) digest.positions = hashes_in("positions");
  for (Index i = 0; top.has("taps_with_nan") && i < top["taps_with_nan"].list_size(); ++i) {
    digest.taps_with_nan.insert(top["taps_with_nan"][i].string());
  }
  if (!top.has("provenance")) return digest;
  for (const auto& [key, ignored] : top["provenance"].object().items()) {
    digest.provenance[key] = top["provenance"][key].string();
  }
  return digest;
}

std::string to_text(const Digest& digest) {
  OrderedJson json{{"format", format_name},
                   {"version", digest_version},
                   {"provenance", digest.provenance},
                   {"tokens", digest.tokens},
                   {"tokens_hash", digest.tokens_hash},
                   {"logits_hash", nullptr},
                   {"taps", OrderedJson::object()}};
  if (!digest.logits_hash.empty()) json["logits_hash"] = digest.logits_hash;
  const auto write = [&](const char* key, const std::map<TapId, std::string>& hashes) {
    // A list, which [] would search.
    auto& list = (json[key] = OrderedJson::object()).get_ref<OrderedJson::object_t&>();
    for (const auto& [id, hash] : hashes) list.emplace_back(id.name(), hash);
  };
  write("taps", digest.taps);
  if (digest.positions) write("positions", *digest.positions);
  if (!digest.taps_with_nan.empty()) json["taps_with_nan"] = digest.taps_with_nan;
  return to_text(json);
}

std::vector<std::string> differing_taps(const Digest& a, const Digest& b) {
  std::map<TapId, std::string> unmatched = a.taps;
  for (const auto& [id, hash] : b.taps) {
    const auto [other, only_in_b] = unmatched.emplace(id, hash);
    if (!only_in_b && other->second == hash) unmatched.erase(other);
  }
  std::vector<std::string> names;
  names.reserve(unmatched.size());
  for (const auto& [id, hash] : unmatched) names.push_back(id.name());
  return names;
}

}  // namespace step5
