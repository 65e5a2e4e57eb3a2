#pragma once

#include "ref_cpu/base/index.hpp"

namespace step5 {

/// Engine::feed() cuts longer passes to this, which bounds their memory and changes no bit.
constexpr Index longest_pass = 4096;

}  // namespace step5
