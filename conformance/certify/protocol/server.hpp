// The project's own back ends as a port.
#pragma once

#include "conformance/backends.hpp"
#include "conformance/certify/protocol/job.hpp"
#include "conformance/faults/catalogue.hpp"

namespace step5::certify {

struct ServerOptions {
  Backend backend = Backend::cpu;

  // To try the harness with.
  bool simulates = false;  ///< run the simulated port in place of the back end
  const Fault* fault = nullptr;
  std::optional<Index> max_tokens;  ///< refuse longer sequences
};

/// Does the job, and returns the reply without writing it. What the back end refuses is
/// `unsupported`, and what the machine cannot do has `failed`.
Reply serve_job(const Job& job, const ServerOptions& options);

}  // namespace step5::certify
