#include "golden/hash.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <vector>

#include "ref_cpu/formats/dtype.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5 {

Hasher::Hasher() : state_(XXH3_createState(), [](XXH3_state_s* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void Hasher::add(std::span<const float> values) {
  int has_odd = 0;  // no early exit, so that the loop is vectorised
  for (const float x : values) has_odd |= is_finite(x) ? 0 : 1;
  if (has_odd == 0) return add_bytes(std::as_bytes(values));
  saw_nan_ |= std::ranges::any_of(values, is_nan);
  saw_infinity_ |= std::ranges::count(values, infinity()) > 0;
  saw_minus_infinity_ |= std::ranges::count(values, -infinity()) > 0;
  std::vector<std::byte> bytes(values.size_bytes());
  encode_floats(DType::f32, values, bytes.data());
  add_bytes(bytes);
}

void Hasher::add(std::span<const std::int32_t> ids) { add_bytes(std::as_bytes(ids)); }

void Hasher::add_bytes(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

std::string Hasher::hex() const { return fmt::format("{:016x}", XXH3_64bits_digest(state_.get())); }

}  // namespace step5
