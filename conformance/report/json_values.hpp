#pragma once

#include "conformance/report/report.hpp"
#include "ref_cpu/base/json.hpp"

namespace step5 {

OrderedJson weight_error_json(const WeightError& error);

}  // namespace step5
