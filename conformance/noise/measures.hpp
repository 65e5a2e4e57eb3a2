// The port's error beside the noise: by size for each row, and along a direction over many rows.
#pragma once

#include "conformance/replay/score.hpp"

namespace step5::noise {

/// Distances from the base rerun, with the elements weighed.
struct RowMeasure {
  Index position = 0;
  double error =
      0;  ///< the port's. For a choice, its worst inversion: `size(1)` is the most allowed
  double noise = 0;         ///< a correct port's
  double size = 0;          ///< of what the gap adds
  bool is_doubted = false;  ///< choices that cannot be followed outweigh the noise
  RowScore::Flaw flaw = RowScore::Flaw::none;
  Tally tally;

  double ratio() const { return error == 0 ? 0 : error / noise; }
};

/// The share of a direction that the port's error holds.
struct Estimate {
  double share = 0;
  double bias = 0;   ///< the share that noise holds on average; a correct port has up to that
  double error = 0;  ///< standard

  /// How far the share is outside what bias explains.
  double excess() const;
};

/// Sums for a least-squares fit, in which each row counts by the inverse of its squared error.
class Projection {
 public:
  /// The direction's squared length in the row, and its products with the port's error and with
  /// each noise rerun's.
  void add(const RowMeasure& row, Index width, double squares, double with_error,
           std::span<const double> with_noise);

  const Positions& rows() const { return rows_; }
  /// How much more noise lies along the direction than along an average one, over several fits.
  static double concentration(std::span<const Projection* const> fits);
  /// Without a `concentration` from a family of like directions, few rows widen the error.
  Estimate estimate(std::optional<double> concentration = {}) const;

 private:
  Positions rows_;
  double signal_ = 0;
  double power_ = 0;
  double squared_powers_ = 0;
  double even_variance_ = 0;  // of the signal, if noise had no direction
  double measured_variance_ = 0;
  std::vector<double> noise_signals_;
};

double quantile(std::vector<double> values, double share);

/// The rows whose error is too large: alone, or as a run of consecutive ones.
struct Oversized {
  Positions rows;
  bool has_run = false;
};

/// `rows` are in order, and have a finite error.
Oversized find_oversized(const std::vector<RowMeasure>& rows);

}  // namespace step5::noise
