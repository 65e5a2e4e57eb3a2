// One row through some NVFP4 experts, from their input to their outputs, with no barrier between
// the projections.
#pragma once

#include <optional>

#include "ref_cpu/base/task_queue.hpp"
#include "ref_cpu/model/ops.hpp"
#include "ref_cpu/vector/nvfp4_product.hpp"

namespace step5::cpu {

/// down(activation(gate(x), up(x))).
struct ExpertMlp {
  const ExpertStack& gate;
  const ExpertStack& up;
  SwiGlu activation;
  const ExpertStack& down;
};

class Nvfp4Experts {
 public:
  /// The stacks and `x` must outlive it.
  Nvfp4Experts(const PanelKernel& kernel, const ExpertMlp& mlp, std::span<const float> x,
               std::span<const int> ids);

  /// Any number of threads call this, at any time, and share what is left to do.
  void work() { queue_.drain(); }
  /// Of the i-th of the ids, once every call of work() has returned. Throws if the work failed.
  std::span<const float> output(Index i) const;

 private:
  enum Projection { gate, up, down, projections };

  struct Expert {
    int id = 0;
    std::array<std::vector<float>, projections> results;  // the activation replaces the gate's
    std::array<std::optional<Nvfp4Product>, projections> products;
    std::optional<Nvfp4Input> activation;
    /// Parts of gate and up, and one for the activation itself.
    std::atomic<Index> steps_to_activation;
  };

  struct Part {
    Expert* expert;
    Projection projection;
    Index number;
  };

  std::vector<Part> parts_in_order();
  void do_task(Index task, Index next);
  void prepare(Index task);
  void activate(Expert& expert) const;

  const PanelKernel& kernel_;
  std::array<const ExpertStack*, projections> stacks_;
  SwiGlu activation_;
  std::span<const float> x_;
  std::optional<Nvfp4Input> input_;
  std::vector<Expert> experts_;

  // The first tasks prepare the input and each product, and the others compute these parts.
  Index preparations_;
  std::atomic<Index> unprepared_;
  std::vector<Part> parts_;
  TaskQueue queue_;
};

}  // namespace step5::cpu
