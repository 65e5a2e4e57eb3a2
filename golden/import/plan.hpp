// Which of a dump's tensors go into which tap.
#pragma once

#include "golden/import/dump.hpp"

namespace step5::dumps {

/// What one rule adds to one tap.
struct Contribution {
  const Rule* rule;
  Target target;
  Steps steps;
  Steps plus;
  Steps positions;
};

/// Each tap's contributions are in the map's order.
using ContributionsByTap = std::map<TapId, std::vector<Contribution>>;

/// Never empty. The map must outlive the plan.
ContributionsByTap plan_import(const Map& map, const Config& config, Dump& dump);

/// The source's steps in one layer of what Dump::find() gave. An InputError if it has none.
Steps steps_in(Dump& dump, const Source& source, const std::map<Index, Steps>& layers,
               Index layer = 0);

/// The tokens or positions of all steps, on which the ranks must agree.
std::vector<Index> joined_ids(Dump& dump, const Source& source, const Steps& steps);

}  // namespace step5::dumps
