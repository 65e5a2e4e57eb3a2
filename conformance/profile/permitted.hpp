// What a port may do or leave, as it likes. Replay supposes one way, and tries the others when a
// tap fails.
#pragma once

#include "conformance/profile/profile.hpp"

namespace step5 {

struct PermittedVariant {
  Variant variant;
  std::string remark;      ///< for the report, if the port turns out to go this way; may be empty
  bool is_by_row = false;  ///< an entry of `either`, which some rows may follow and others not
};

struct OtherReading {
  Profile profile;
  std::vector<Tap> taps;  ///< where it differs
  std::string remark;
  bool is_by_row = false;
};

/// The entries of `either`. Also, a fault that the profile accepts may be absent, or take another
/// form.
std::vector<OtherReading> other_readings(const Profile& profile);

/// Those, as edits of the graph. Also, a port that gives dequantised FP8 experts may still quantise
/// their inputs. The graph must outlive the result.
std::vector<PermittedVariant> permitted_variants(const Graph& graph, const Profile& profile);

}  // namespace step5
