#include "ref_cpu/vector/nvfp4_experts.hpp"

#include "ref_cpu/scalar/formulas.hpp"

namespace step5::cpu {

Nvfp4Experts::Nvfp4Experts(const PanelKernel& kernel, const ExpertMlp& mlp,
                           std::span<const float> x, std::span<const int> ids)
    : kernel_(kernel),
      stacks_{&mlp.gate, &mlp.up, &mlp.down},
      activation_(mlp.activation),
      x_(x),
      experts_(ids.size()),
      preparations_(1 + Index{projections} * std::ssize(ids)),
      unprepared_(preparations_),
      parts_(parts_in_order()),
      queue_(preparations_ + std::ssize(parts_),
             [this](Index task, Index next) { do_task(task, next); }) {
  for (std::size_t i = 0; i < ids.size(); ++i) {
    experts_[i].id = ids[i];
    experts_[i].steps_to_activation = 2 * Nvfp4Product::parts_for(mlp.gate.outputs()) + 1;
  }
}

std::span<const float> Nvfp4Experts::output(Index i) const {
  queue_.rethrow();
  return experts_[i].results[down];
}

/// The last expert's activation is ready by the time that the others' outputs are.
std::vector<Nvfp4Experts::Part> Nvfp4Experts::parts_in_order() {
  std::vector<Part> parts;
  const auto add = [&](Expert& expert, Projection projection) {
    const Index count = Nvfp4Product::parts_for(stacks_[projection]->outputs());
    for (Index number = 0; number < count; ++number) parts.push_back({&expert, projection, number});
  };
  for (Expert& expert : experts_) {
    add(expert, gate);
    add(expert, up);
  }
  for (Expert& expert : experts_) add(expert, down);
  return parts;
}

void Nvfp4Experts::do_task(Index task, Index next) {
  if (task < preparations_) return prepare(task);
  if (!queue_.wait_for_zero(unprepared_)) return;
  Nvfp4Rows ahead{};
  if (next - preparations_ < std::ssize(parts_)) {
    const Part& part = parts_[next - preparations_];
    ahead = part.expert->products[part.projection]->weights_of(part.number);
  }
  const auto [expert, projection, number] = parts_[task - preparations_];
  const Nvfp4Product& product = *expert->products[projection];
  if (projection != down) {
    product.compute(*input_, number, ahead);
    if (--expert->steps_to_activation == 1) activate(*expert);
  } else if (queue_.wait_for_zero(expert->steps_to_activation)) {
    product.compute(*expert->activation, number, ahead);
  }
}

void Nvfp4Experts::prepare(Index task) {
  if (task == 0) {
    input_.emplace(x_);
  } else {
    Expert& expert = experts_[(task - 1) / projections];
    const Index projection = (task - 1) % projections;
    const ExpertStack& stack = *stacks_[projection];
    expert.results[projection].resize(stack.outputs());
    expert.products[projection].emplace(kernel_, stack.values, expert.id,
                                        expert.results[projection]);
  }
  --unprepared_;
}

void Nvfp4Experts::activate(Expert& expert) const {
  std::vector<float>& values = expert.results[gate];
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = swiglu(values[i], expert.results[up][i], activation_.limit);
  expert.activation.emplace(values);
  --expert.steps_to_activation;
}

}  // namespace step5::cpu
