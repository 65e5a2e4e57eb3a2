// The declarations that drafting a profile tries.
#pragma once

#include <set>

#include "conformance/profile/profile.hpp"

namespace step5 {

/// Profiles that are one declaration away from `profile`, and change how one of the `suspects` is
/// made. Broad declarations come before narrow ones. The `settled` taps have already passed.
std::vector<Profile> profile_guesses(const Profile& profile, const std::set<Tap>& suspects,
                                     const std::set<Tap>& settled);

}  // namespace step5
