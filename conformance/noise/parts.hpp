// The addends that a tap is made of, and the factor with which each is in the port's rows.
#pragma once

#include "conformance/noise/study.hpp"

namespace step5::noise {

struct PartFactor {
  std::string_view name;
  std::optional<Index> index;
  /// Scales this part. Empty for the tap as a whole.
  std::optional<Gain> gain;
  Estimate estimate;  ///< of the factor − 1
  Positions rows;     ///< those that hold the part

  /// The least departure from 1 that counts.
  double threshold(double precision_factor) const;
  double deviations() const { return estimate.excess() / estimate.error; }
};

class PartFits {
 public:
  /// Adds the study's present rows.
  void add(Study& study);
  std::vector<PartFactor> factors() const;

 private:
  struct Fit {
    std::optional<Gain> gain;
    Projection projection;
  };

  Projection* fit(std::string_view name, std::optional<Index> index,
                  const std::optional<Gain>& gain);
  void add_addend(Study& study, NodeId node, const std::optional<Gain>& gain);
  void add_through_head(Study& study, NodeId last_output);
  void add_heads(Study& study, NodeId node);
  void add_experts(Study& study, NodeId node);

  std::map<std::string_view, std::map<std::optional<Index>, Fit>> fits_;
};

}  // namespace step5::noise
