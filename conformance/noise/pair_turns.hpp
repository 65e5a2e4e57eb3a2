// How far a port's RoPE pairs are turned from the expected ones, and the position that implies.
#pragma once

#include <complex>
#include <numbers>

#include "conformance/oracle/ops.hpp"

namespace step5 {

class PairTurns {
 public:
  explicit PairTurns(const oracle::ops::Norm& op) : op_(op), turns_(op.frequencies.size()) {}

  /// Any number of whole heads.
  template <class Expected, class Found>
  void add(const Expected& expected, const Found& found) {
    const Index pairs = std::ssize(turns_);
    for (Index head = 0; head < std::ssize(found); head += op_.weight.spec.columns()) {
      for (Index j = 0; j < pairs; ++j) {
        turns_[j] += std::complex<double>(found[head + j], found[head + j + pairs]) *
                     std::complex<double>(expected[head + j], -expected[head + j + pairs]);
      }
    }
    for (Index i = 0; i < std::ssize(found); ++i)
      squared_error_ += std::pow(static_cast<double>(found[i]) - expected[i], 2);
  }

  /// A whole number of positions. The slowest pair corrects the guess, and each faster one refines
  /// it.
  double offset_near(double offset) const {
    for (Index j = std::ssize(turns_) - 1; j >= 0; --j) {
      const double frequency = op_.frequencies[j];
      offset += std::remainder(std::arg(turns_[j]) - offset * frequency, 2 * std::numbers::pi) /
                frequency;
    }
    return std::round(offset);
  }

  /// What is left if the expected pairs are turned by so many positions.
  double squared_error(double offset) const {
    double left = squared_error_;
    for (std::size_t j = 0; j < turns_.size(); ++j)
      left += 2 * std::real(turns_[j] * (1.0 - std::polar(1.0, -offset * op_.frequencies[j])));
    return left;
  }

 private:
  const oracle::ops::Norm& op_;
  std::vector<std::complex<double>> turns_;
  double squared_error_ = 0;
};

}  // namespace step5
