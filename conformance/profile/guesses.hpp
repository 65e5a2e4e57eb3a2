// The declarations that drafting a profile tries.
#pragma once

#include <set>

#include "conformance/profile/profile.hpp"

namespace step5 {

/// Profiles that are one declaration away from `profile`, and change how one of the `suspects` is
/// made. Broad declarations come before narrow ones. The `settled` taps have already passed.
std::vector<Profile> profile_guesses(const Profile& profile, const std::set<Tap>& suspects,
                                     const std::set<Tap>& settled);

/// Those for the inputs of all weights in that format.
std::vector<Profile> guesses_by_weights(const Profile& profile, const std::string& format);

}  // namespace step5
