#include "ref_cuda/memory/side_work.hpp"

#include <utility>
#include <vector>

#include "ref_cpu/base/parallel.hpp"

namespace step5::cuda {

void SideWork::do_among(Index count, Index urgent, const std::function<void(Index)>& body) {
  const Index tasks = std::exchange(tasks_, 0);
  std::vector<Index> order;  // side task t is −1 − t
  Index placed = 0;
  for (Index call = 0; call < count; ++call) {
    while (call > urgent && placed * (count - urgent) < tasks / 2 * (call - urgent))
      order.push_back(-1 - placed++);
    order.push_back(call);
  }
  while (placed < tasks) order.push_back(-1 - placed++);
  parallel_for(std::ssize(order),
               [&](Index i) { order[i] < 0 ? task_(-1 - order[i]) : body(order[i]); });
}

}  // namespace step5::cuda
