#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

struct XXH3_state_s;

namespace step5 {

/// The arithmetic behind stored hashes: dot16, exp, the shapes of sums, and the rest of
/// docs/arithmetic.md. Changing any bit of any result means a new number.
constexpr int arithmetic_version = 1;

/// XXH3-64, fed piece by piece.
class Hasher {
 public:
  Hasher();

  /// As little-endian FP32, with one bit pattern for NaN.
  void add(std::span<const float> values);
  /// As little-endian I32.
  void add(std::span<const std::int32_t> ids);
  void add_bytes(std::span<const std::byte> bytes);
  bool saw_nan() const { return saw_nan_; }
  /// −∞ counts only if it is no mask.
  bool saw_non_finite(bool may_be_masked) const {
    return saw_nan_ || saw_infinity_ || (saw_minus_infinity_ && !may_be_masked);
  }
  /// 16 hexadecimal digits.
  std::string hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
  bool saw_nan_ = false;
  bool saw_infinity_ = false;
  bool saw_minus_infinity_ = false;
};

template <class Values>
std::string hash_of(const Values& values) {
  Hasher hasher;
  hasher.add(values);
  return hasher.hex();
}

}  // namespace step5
