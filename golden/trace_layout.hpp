// Works out how a stored tensor divides into rows, or says what is wrong with its shape.
#pragma once

#include "golden/trace_files.hpp"

namespace step5 {

struct TapLayout {
  Index width = 0;               ///< stored elements in a row, padding included
  std::vector<Index> positions;  ///< in stored order
};

/// For a tensor that names a tap of this model.
TapLayout layout_of(const TraceTensor& stored, const Config& config, Index tokens);

}  // namespace step5
