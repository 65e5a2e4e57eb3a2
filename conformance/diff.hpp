// Compares two runs of one engine, bit for bit. It needs no model.
#pragma once

#include <optional>

#include "golden/digest.hpp"
#include "ref_cpu/model/rows.hpp"

namespace step5 {

/// Where and how far one tap moved. Known only when both runs are traces.
struct Movement {
  Positions positions;  ///< the rows that differ
  Index column = 0;     ///< the first element that differs, in the first of those rows
  double before = 0;
  double after = 0;
  double share = 0;  ///< of all elements
  double relative_error = 0;
  /// Small enough that only the order of some sum may have changed.
  bool may_be_reordering = false;
};

struct Difference {
  Index compared = 0;              ///< taps that both runs have
  std::vector<std::string> moved;  ///< in the model's order; so does any that is not finite
  std::vector<std::string> only_before;
  std::vector<std::string> only_after;
  std::optional<Movement> first;
  std::vector<std::string> warnings;
  bool is_flawed = false;  ///< the first that moved is not finite, or has other positions

  /// A tap that the baseline has and the new run lacks is a change; an added tap is not.
  bool is_same() const { return moved.empty() && only_before.empty(); }
};

/// Each path is a trace or a digest. An InputError if the runs had other tokens, or share no tap.
Difference diff(const Path& before, const Path& after);

/// Reads a digest, or makes one from a trace.
Digest digest_of(const Path& path);

bool is_digest(const Path& path);

}  // namespace step5
