// What is certified, and the model runs that each area takes.
#pragma once

#include <optional>
#include <span>

#include "conformance/certify/protocol/job.hpp"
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
  enum class Kind { format, model, ops, text, serving, probe, part };

  std::string_view name;
  Kind kind;
  /// A failure here denies this tier and those above it.
  Tier tier;
  /// Whether the tier also needs the area to be supported. Of the formats it needs any one.
  bool is_needed;
  std::string_view what;

  /// It takes long, so it is run, and appears in a certificate, only if it is named.
  bool is_on_request() const { return name == "very-long"; }
};

/// A program that speaks the protocol, or one that serves completions.
enum class Subject { port, server };

/// In the order in which they are run.
std::span<const Area> areas(Subject subject);
/// An InputError for an unknown name.
const Area& area_named(std::string_view name, Subject subject);

/// Whether the area is there to rule out this fault.
bool must_rule_out(const Area& area, const Fault& fault);

struct Length {
  Index tokens;
  Index decoded = 0;  ///< of those, the last so many
  std::optional<Prefix> prefix;
};

struct ModelCase {
  /// What the run is also compared with, bit for bit.
  enum class Twin { none, prefilled, singles, repeats };

  std::string fixture;
  std::vector<Length> lengths;  ///< several make a batch
  Twin twin = Twin::none;
  bool taps_indexer = false;
  std::optional<Index> last_layer;

  /// Of a schedule. The ids of its drafts are still to be drawn.
  std::string title;
  std::vector<Step> steps;
  /// Not run under a lower `--tier`.
  Tier tier = Tier::none;
  /// If the port refuses it, the area is judged without it, and the certificate says so.
  bool is_optional = false;
  std::string experts;  ///< empty for the format in which the port did best

  /// What is run beside the text model, or in its place.
  enum class Part { none, stages, image_rows, overview, crop };
  Part part = Part::none;

  bool is_tile() const { return part == Part::overview || part == Part::crop; }

  /// Such as "mini-20+20".
  std::string name() const;
};

/// A fixture's name with the lengths at which its attention changes.
struct Geometry {
  explicit Geometry(std::string fixture);

  std::string name;
  Index region = 0, window = 0, limit = 0, first_full = 0;
};

/// Empty for an area that does not run the model, or that needs a fixture of the other widths.
std::vector<ModelCase> cases_of(const Area& area, bool real_widths);

}  // namespace step5::certify
