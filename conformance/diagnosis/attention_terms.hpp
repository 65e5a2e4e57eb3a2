// Looks into attention's sum over keys, for what its result alone does not show.
#pragma once

#include "conformance/diagnosis/errors.hpp"

namespace step5 {

struct LostKeys {
  Index position;  ///< of the query
  Positions keys;
  Positions heads;  ///< empty if all lack them
};

class AttentionTerms {
 public:
  /// Of attention. They must outlive this.
  explicit AttentionTerms(const Errors& errors);

  /// The run of keys without which that row is the port's, if there is one.
  std::optional<LostKeys> lost_keys(Index row) const;
  /// The effect of a score that falls with the key's age, as a position bias does.
  Exact effect_of_age() const;
  /// The relative noise in the cached values. Only such noise can move a head out of the space that
  /// its values span: no change of scores or masks can.
  double value_noise() const;

 private:
  struct Head {
    Positions keys;
    std::vector<double> weights;
    std::vector<std::span<const oracle::Uncertain>> values;
  };

  Head head_of(Index row, Index head) const;
  /// A few of them, spread over the groups.
  Positions some_heads() const;

  const Errors& errors_;
  oracle::ops::Attention op_;
  std::vector<oracle::Estimates> inputs_;
};

}  // namespace step5
