#include "ref_cpu/tests/support/fp32_products.hpp"

namespace step5::testing {

TEST_CASE("the host's FP32 products are one chain of fused multiply-adds") {
  check_products(*fp32::host_machine());
}

TEST_CASE("rounding on an FP32 machine is that of BF16 and of E4M3") {
  const fp32::Rounding to_bf16{8, -126};
  const fp32::Rounding to_e4m3{4, -6, 448};
  Index wrong = 0;
  for (std::uint32_t bits = bits_of(0x1p-30F); bits < bits_of(0x1p30F); bits += 0x4000) {
    for (const float x : {float_from(bits), -float_from(bits + 1)}) {
      wrong += to_bf16(x) == bf(x) && to_e4m3(x) == decode_e4m3(encode_e4m3(x)) ? 0 : 1;
    }
  }
  CHECK(wrong == 0);
}

}  // namespace step5::testing
