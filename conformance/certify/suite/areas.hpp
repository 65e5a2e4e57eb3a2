// What is certified, and the model runs that each area takes.
#pragma once

#include <optional>
#include <span>

#include "conformance/faults/catalogue.hpp"
#include "ref_cpu/checkpoint/config.hpp"

namespace step5::certify {

/// How long a context is certified.
enum class Tier { none, brief, dense, sparse };

std::string_view name_of(Tier tier);
/// Such as "up to 4,104 tokens".
std::string_view reach_of(Tier tier);
/// An InputError for an unknown name.
Tier tier_named(std::string_view name);

struct Area {
  enum class Kind { format, model, ops, text };

  std::string_view name;
  Kind kind;
  /// A failure here denies this tier and those above it.
  Tier tier;
  /// Whether the tier also needs the area to be supported. Of the formats it needs any one.
  bool is_needed;
  std::string_view what;
};

/// In the order in which they are run.
std::span<const Area> areas();
/// An InputError for an unknown name.
const Area& area_named(std::string_view name);

/// Whether the area is there to rule out this fault.
bool must_rule_out(const Area& area, const Fault& fault);

struct Length {
  Index tokens;
  Index decoded = 0;  ///< of those, the last so many
};

struct ModelCase {
  /// What the run is also compared with, bit for bit.
  enum class Twin { none, prefilled, singles, repeats };

  std::string fixture;
  std::vector<Length> lengths;  ///< several make a batch
  Twin twin = Twin::none;
  bool taps_indexer = false;
  std::optional<Index> last_layer;

  /// Such as "mini-20+20".
  std::string name() const;
};

/// Empty for an area that does not run the model, or that needs a fixture of the other widths.
std::vector<ModelCase> cases_of(const Area& area, bool real_widths);

}  // namespace step5::certify
