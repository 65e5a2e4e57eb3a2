// The numbers in the model that a port may have wrong by any amount, and a search for the port's.
#pragma once

#include "conformance/faults/catalogue.hpp"

namespace step5 {

struct Parameter {
  enum class Kind { factor, real, whole, listed };

  std::string_view name;
  Kind kind;  ///< a `listed` one has no values between its tries
  std::vector<Tap> taps;
  /// Zero where the op has no such number.
  double (*specified)(const oracle::Recipe&);
  void (*set)(oracle::Recipe&, double value);
  /// Where a search starts: multiples of the specified value, or for a `listed` one the values.
  std::vector<double> tries;

  Variant at(double value) const;
};

const std::vector<Parameter>& parameters();

struct ParameterFit {
  const Parameter* parameter;
  double expected;
  double found;
  double uncertainty;
  double error_left;  ///< the squared error, as a share of that with the specified value
};

/// The port's squared error under each variant.
using ErrorsUnder = std::function<std::vector<double>(const std::vector<Variant>&)>;

/// Empty if no other value comes nearer to the port than the recipe's.
std::optional<ParameterFit> fit_parameter(const Parameter& parameter, const oracle::Recipe& recipe,
                                          const ErrorsUnder& errors_under);

/// The one that leaves the least error. `recipe_with` gives the op that has a parameter, or null
/// for one that is not to be tried.
std::optional<ParameterFit> best_parameter(
    const std::function<const oracle::Recipe*(const Parameter&)>& recipe_with,
    const ErrorsUnder& errors_under);

/// The finite values that a fault gives to parameters of the op that makes `tap`.
std::vector<ParameterFit> parameters_changed(Tap tap, const oracle::Recipe& specified,
                                             const oracle::Recipe& faulty);

/// Faults whose errors are within this factor of the best cannot be told from it.
constexpr double equally_good = 1.25;

}  // namespace step5
