#pragma once

#include "ref_cpu/base/json.hpp"

namespace step5 {

/// Fills a Mustache template. Every {{value}} is escaped; null, false and empty ones skip a
/// section.
std::string fill_page(const std::string& page, const Json& values);

}  // namespace step5
