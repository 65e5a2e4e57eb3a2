#include "ref_cuda/memory/weights.hpp"

#include <typeinfo>

#include "fixtures/synthetic.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cuda/kernels/kernels.hpp"

namespace step5::cuda {
namespace {

/// Bounds the host memory of an upload.
constexpr Index slab_bytes = Index{64} << 20;

/// Null for a subclass too, which may read something else.
const SyntheticWeights* as_synthetic(const WeightSource& source) {
  return typeid(source) == typeid(SyntheticWeights) ? static_cast<const SyntheticWeights*>(&source)
                                                    : nullptr;
}

void require_exact(const Weight& weight, DType stored, DType wanted) {
  if (stored == wanted || size_of(stored) < size_of(wanted)) return;
  throw InputError("{} is {}, expected {} on the cuda back end", weight.spec.name, name_of(stored),
                   name_of(wanted));
}

void require_sound_global_scales(const Weight& weight) {
  const Index matrices = nvfp4_tensors(weight.spec).global_scales.elements();
  for (Index matrix = 0; matrix < matrices; ++matrix) weight.global_scale(matrix);
}

}  // namespace

const float* ResidentWeights::floats(const Weight& weight) {
  return find(weight, DType::f32).memory.as<float>();
}

kernels::Matrices ResidentWeights::matrix(const Weight& weight) { return stack({weight, {}}); }

kernels::Matrices ResidentWeights::stack(const ExpertStack& stack) {
  const Weight& weight = stack.values;
  const Operand values = find(weight, stack.is_fp8() ? DType::e4m3 : DType::bf16);
  const Index outputs = weight.spec.shape.end()[-2];
  kernels::Matrices result{.outputs = outputs,
                           .values = values,
                           .count = weight.spec.rows() / outputs,
                           .stride = outputs * values.pitch};
  if (stack.is_fp8()) {
    result.format = kernels::WeightFormat::e4m3;
    result.scales = floats(stack.scales);
  } else if (weight.nvfp4) {
    result.scales = floats({weight.source, nvfp4_tensors(weight.spec).global_scales});
  }
  return result;
}

const PaddedRows& ResidentWeights::find(const Weight& weight, DType type) {
  const auto key = std::tie(weight.source, weight.spec.name, weight.narrowed, type);
  if (const auto found = loaded_.find(key); found != loaded_.end()) return found->second;

  PaddedRows rows{load(weight, type), weight.spec.columns() * size_of(type)};
  const bool for_tensor_cores = type != DType::f32;
  if (for_tensor_cores) rows = stream_.padded(rows.memory, weight.spec.rows(), rows.pitch);
  stream_.wait();  // kernels fetch weights ahead, without waiting for those before them
  return loaded_.emplace(key, std::move(rows)).first->second;
}

Memory ResidentWeights::load(const Weight& weight, DType type) const {
  const TensorSpec& spec = weight.spec;
  if (weight.nvfp4) require_sound_global_scales(weight);
  const Index row_bytes = spec.columns() * size_of(type);
  Memory memory = stream_.allocate(spec.rows() * row_bytes);

  if (const SyntheticWeights* synthetic = as_synthetic(*weight.source)) {
    const DType rounded_to = weight.narrowed && spec.type == DType::f32 ? DType::bf16 : spec.type;
    require_exact(weight, rounded_to, type);
    kernels::draw(stream_.queue(), synthetic->distribution_of(spec), rounded_to, type,
                  spec.elements(), memory.as());
    return memory;
  }

  const Index slab_rows = ceil_div(slab_bytes, row_bytes);
  for (Index first = 0; first < spec.rows(); first += slab_rows) {
    Matrix slab = weight.read(first, std::min(slab_rows, spec.rows() - first));
    require_exact(weight, slab.type, type);
    if (slab.type != type) slab = make_matrix(type, slab.floats(), slab.columns);
    stream_.write(memory.from(first * row_bytes), slab.bytes());
  }
  return memory;
}

}  // namespace step5::cuda
