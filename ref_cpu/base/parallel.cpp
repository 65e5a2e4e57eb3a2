#include "ref_cpu/base/parallel.hpp"

#include <omp.h>

#include <exception>

namespace step5 {

void set_thread_count(int threads) {
  static const int default_threads = omp_get_max_threads();
  omp_set_num_threads(threads > 0 ? threads : default_threads);
}

int thread_count() { return omp_get_max_threads(); }

void parallel_for(Index count, const std::function<void(Index)>& body) {
  if (count <= 1 || omp_in_parallel() != 0) {
    for (Index i = 0; i < count; ++i) body(i);
    return;
  }
  std::exception_ptr failure;
  Index failed_at = count;
#pragma omp parallel for schedule(dynamic)
  for (Index i = 0; i < count; ++i) {
    try {
      body(i);
    } catch (...) {
#pragma omp critical(step5_parallel_failure)
      if (i < failed_at) {
        failed_at = i;
        failure = std::current_exception();
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace step5
