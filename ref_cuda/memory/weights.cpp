#include "ref_cuda/memory/weights.hpp"

namespace step5::cuda {
namespace {

auto key_of(const Weight& weight) {
  return std::tie(weight.source, weight.spec.name, weight.narrowed);
}

}  // namespace

// Each load is waited for, since kernels fetch weights ahead of the work that precedes them.

const float* ResidentWeights::floats(const Weight& weight) {
  auto found = floats_.find(key_of(weight));
  if (found == floats_.end()) {
    found = floats_.emplace(key_of(weight), stream_.upload<float>(weight.floats())).first;
    stream_.wait();
  }
  return found->second.as<float>();
}

kernels::Matrices ResidentWeights::matrix(const Weight& weight) {
  const auto found = matrices_.find(key_of(weight));
  return found != matrices_.end() ? found->second.matrices : stack({weight, {}});
}

kernels::Matrices ResidentWeights::stack(const ExpertStack& stack) {
  const auto key = key_of(stack.values);
  if (const auto found = matrices_.find(key); found != matrices_.end()) {
    return found->second.matrices;
  }

  const MatrixLayout layout(stack);
  const Memory memory = stream_.allocate(layout.count * layout.bytes);
  for (Index matrix = 0; matrix < layout.count; ++matrix) {
    load_matrix(stream_.queue(), layout, matrix, memory.as() + matrix * layout.bytes);
    require_sound_scales(layout, matrix);
  }
  stream_.wait();
  kernels::Matrices matrices = layout.at(memory.as(), layout.count, layout.bytes);
  matrices.scales = scales(stack);
  matrices_.emplace(key, Loaded{memory, matrices});
  return matrices;
}

const float* ResidentWeights::scales(const ExpertStack& stack) {
  if (stack.is_fp8()) return floats(stack.scales);
  if (!stack.is_nvfp4()) return nullptr;
  return floats({stack.values.source, nvfp4_tensors(stack.values.spec).global_scales});
}

void ResidentWeights::clear() {
  floats_.clear();
  matrices_.clear();
}

}  // namespace step5::cuda
