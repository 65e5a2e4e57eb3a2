// Takes a port through the whole suite. docs/certify.md describes it.
#pragma once

#include "conformance/certify/suite/certificate.hpp"
#include "conformance/check.hpp"

namespace step5::certify {

struct CertifyOptions {
  Subject subject = Subject::port;
  Verdict required = Verdict::conformant;
  /// Must be reached, and no area above it is run. Without it, all are run and `short` passes.
  std::optional<Tier> tier;
  /// Each must be certified. If there are any, and no `tier`, only these are run.
  std::set<std::string> areas;
  std::set<std::string> skipped;
  bool real_widths = false;
  bool fail_fast = false;
  bool trusts_weights = false;
  Seed seed = default_seed;
  Profile profile;
  std::string tokenizer;  ///< a tokenizer.json; empty for the synthetic one
  Path checkpoints;       ///< where to keep them; empty for nowhere

  /// Called with the id of each job as it starts, and with each area as it ends.
  std::function<void(std::string_view)> on_job = [](std::string_view /*id*/) {};
  std::function<void(const AreaResult&)> on_area = [](const AreaResult& /*result*/) {};
};

/// An InputError for options that cannot be used, found without running anything.
void validate(const CertifyOptions& options);

Certificate certify_port(Driver& driver, const CertifyOptions& options);

}  // namespace step5::certify
