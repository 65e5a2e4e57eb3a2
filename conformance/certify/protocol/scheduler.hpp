#pragma once

#include "conformance/certify/protocol/job.hpp"

namespace step5::certify {

/// Takes the job's sequences through one engine, step by step, and writes their traces. Within a
/// step they take turns, which changes no bit.
void run_job(Engine& engine, const Job& job);

}  // namespace step5::certify
