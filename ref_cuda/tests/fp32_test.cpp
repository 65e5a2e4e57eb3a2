#include "ref_cpu/tests/support/fp32_products.hpp"
#include "ref_cuda/tests/support.hpp"

namespace step5::testing {

TEST_CASE("the device's FP32 products are one chain of fused multiply-adds") {
  check_products(*cuda::fp32_machine());
}

}  // namespace step5::testing
