// A run reduced to one hash for each tap: small enough to commit.
#pragma once

#include <map>

#include "golden/hash.hpp"
#include "golden/images.hpp"
#include "ref_cpu/model/rows.hpp"
#include "ref_cpu/model/taps.hpp"

namespace step5 {

constexpr int digest_version = 1;

struct Digest {
  Index tokens = 0;
  std::string tokens_hash;
  std::string logits_hash;  ///< of the last position; empty when the run does not have it
  /// Made without a config, so ids are those of parse_tap()'s default.
  std::map<TapId, std::string> taps;
  std::set<std::string> taps_with_nan;  ///< or with an infinity
  /// How the run was made: model, back end, versions. No comparison looks at it.
  Metadata provenance;
  /// The hash of a tap's positions, unless they count up from 0. Some stored digests do not say.
  std::optional<std::map<TapId, std::string>> positions;

  /// Adds a tap with these values.
  void add(TapId id, const Hasher& values, const Positions& rows);
};

/// Only `tokens` and `tokens_hash`. For a tile they are its side and the hash of its pixels.
Digest digest_of_input(std::span<const Token> tokens, const std::optional<ImageInput>& image);

Digest read_digest(const Path& path);
std::string to_text(const Digest& digest);

/// The taps whose hashes differ or that only one digest has, in the model's order.
std::vector<std::string> differing_taps(const Digest& a, const Digest& b);

}  // namespace step5
