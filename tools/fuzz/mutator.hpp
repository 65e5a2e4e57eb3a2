// Changed bytes seldom leave JSON valid, or a safetensors header true to its data. These edits
// mostly do, so they reach the code behind the first checks.
#pragma once

#include <random>
#include <string>

namespace step5::fuzz {

/// Replaces, repeats or drops a few JSON values, wherever in the input they are.
std::string mutate(const std::string& input, std::minstd_rand& random);

}  // namespace step5::fuzz
