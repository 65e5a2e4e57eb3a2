#pragma once

#include <functional>

#include "ref_cpu/base/index.hpp"

namespace step5 {

/// Sets how many threads parallel_for() uses when called from this thread. Zero restores OpenMP's
/// default. No result depends on the count.
void set_thread_count(int threads);
int thread_count();

/// Calls body(0) … body(count − 1) across the threads, or in order when already inside such a
/// loop. If some calls throw, the one with the lowest index is rethrown.
void parallel_for(Index count, const std::function<void(Index)>& body);

}  // namespace step5
