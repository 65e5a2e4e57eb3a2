#pragma once

#include "conformance/report/report.hpp"

namespace step5 {

/// Reads the JSON reports of all shards of one check, in any order, and gives the whole check's.
/// Refuses a missing or repeated shard, and one from another check.
Report merge_reports(const std::vector<Path>& files);

/// Adds what a check of later layers found. The coverage is left to the caller.
void append_findings(Report& whole, const Report& later);

}  // namespace step5
