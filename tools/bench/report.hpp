// The benchmark's results, as a table and as JSON.
#pragma once

#include <optional>

#include "ref_cuda/timings.hpp"
#include "tools/bench/bench.hpp"

namespace step5::bench {

struct SectionResult {
  std::string name;
  std::string skipped;  ///< the reason; empty if it ran
  std::vector<Measurement> lines;
};

struct Card {
  std::string name;
  cuda::Ceilings ceilings;
};

std::string table_heading();
std::string table_rows(const std::vector<Measurement>& lines);
std::string card_text(const Card& card);

/// What was not measured is null.
std::string results_json(const std::vector<SectionResult>& sections,
                         const std::optional<Card>& card);

}  // namespace step5::bench
