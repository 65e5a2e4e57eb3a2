// What a server is asked about each probe.
#pragma once

#include "conformance/certify/suite/areas.hpp"
#include "fixtures/synthetic.hpp"

namespace step5::certify {

/// A request gives the logits of its last token alone, so each wanted row is a prompt of its own.
struct Prompts {
  std::vector<Token> tokens;
  Positions rows;
};

struct ProbeCase {
  std::string name;
  std::string part;  ///< names the probe
  /// Their requests take turns.
  std::vector<Prompts> sequences;
  Index at_once = 1;
  /// Tokens to generate from each sequence, whose only row is then its last.
  Index decoded = 0;
};

/// Empty for an area without probes, or one that needs the other widths.
std::vector<ProbeCase> probe_cases(const Area& area, bool real_widths, Seed seed);

}  // namespace step5::certify
