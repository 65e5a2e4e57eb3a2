// An import map: where a dump keeps each tap, and in what form. docs/import.md has the format.
#pragma once

#include "golden/import/name_pattern.hpp"
#include "ref_cpu/model/taps.hpp"

namespace step5::dumps {

/// How the ranks' tensors make one.
enum class RankMode { join, add, same, rows };

/// Tensors of a dump, and how to read each.
struct Source {
  std::string origin;  ///< such as "map.json: taps[2]"
  std::optional<NamePattern> file;
  std::optional<NamePattern> tensor;
  std::optional<DType> type;
  Index offset = 0;
  std::optional<Shape> shape;  ///< with at most one −1
  bool exchanges_axes = false;
  std::vector<Index> axis_order;
  RankMode ranks = RankMode::same;
  std::optional<DType> round;

  bool has(Placeholder placeholder) const;
  /// The patterns, for a message.
  std::string describe() const;
};

struct Target {
  Tap tap;
  std::optional<Index> layer;  ///< unset when it comes from {layer}
  bool plain_region_ids = false;
  bool is_copied = false;  ///< whole on every rank, in a fused tensor whose other taps are joined

  bool operator==(const Target&) const = default;
};

/// Which positions a rule's rows are at.
struct Placement {
  enum class Kind { unstated, first, last, listed, dumped, before_last };

  Kind kind = Kind::unstated;
  std::vector<Index> list;
  Source source;
};

struct Rule {
  Source source;
  std::vector<Target> targets;  ///< several for a fused tensor
  bool interleaved = false;
  std::optional<Index> block;
  std::optional<Source> plus;
  Placement placement;
  bool optional = false;
};

struct Map {
  std::string origin;
  std::optional<Source> tokens;
  std::vector<Rule> rules;
};

/// An InputError, which starts with `origin`, for an unknown key or a value that makes no sense.
Map parse_map(std::string_view text, const std::string& origin);

}  // namespace step5::dumps
