#include "ref_cuda/memory/side_work.hpp"

#include <algorithm>
#include <utility>

#include "ref_cpu/base/parallel.hpp"

namespace step5::cuda {

void SideWork::do_among(Index count, const std::function<void(Index)>& body) {
  const std::function<void()> share = std::exchange(share_, nullptr);
  if (!share) return parallel_for(count, body);
  constexpr Index calls_per_thread = 6;
  const Index threads = thread_count();
  const Index at_once = std::max<Index>(threads - ceil_div(count, calls_per_thread), 0);
  parallel_for(threads + count,
               [&](Index i) { i >= at_once&& i < at_once + count ? body(i - at_once) : share(); });
}

}  // namespace step5::cuda
