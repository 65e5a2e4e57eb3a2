#pragma once

#include "golden/converter/companions.hpp"
#include "golden/converter/job.hpp"

namespace step5::converter {

/// Writes ModelOpt's settings, the index and, last, config.json, for shards that are all there.
void write_settings(const Source& source, const ConversionPlan& plan, const LockedFolder& folder);

}  // namespace step5::converter
