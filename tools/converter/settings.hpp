#pragma once

#include "tools/converter/folder.hpp"
#include "tools/converter/job.hpp"

namespace step5::converter {

/// Writes ModelOpt's settings, the index and, last, config.json, for shards that are all there.
void write_settings(const Source& source, const Plan& plan, const OutputFolder& folder);

}  // namespace step5::converter
