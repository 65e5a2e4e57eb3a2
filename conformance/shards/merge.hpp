#pragma once

#include "conformance/report/report.hpp"

namespace step5 {

/// Reads the JSON reports of all shards of one check, in any order, and gives the whole check's.
/// Refuses a missing or repeated shard, and one from another check.
Report merge_reports(const std::vector<Path>& files);

}  // namespace step5
