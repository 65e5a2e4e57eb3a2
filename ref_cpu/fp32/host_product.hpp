#pragma once

#include "ref_cpu/fp32/machine.hpp"

namespace step5::fp32 {

/// With the instruction set of cpu::default_kernel().
void multiply_on_host(const Batch& batch);

}  // namespace step5::fp32
