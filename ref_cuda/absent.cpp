// Takes the engine's place in a build without CUDA.
#include "ref_cpu/base/error.hpp"
#include "ref_cuda/cuda.hpp"
#include "ref_cuda/timings.hpp"

namespace step5::cuda {
namespace {

[[noreturn]] void refuse() {
  throw EnvironmentError("the cuda back end cannot run: {}", unavailable_reason());
}

}  // namespace

std::string unavailable_reason() { return "built without CUDA: " STEP5_NO_CUDA; }

Device describe_device() { refuse(); }

std::unique_ptr<Engine> make_engine(const Model& /*model*/, Dot16 /*mode*/) { refuse(); }

std::unique_ptr<Engine> make_engine(const Model& /*model*/, Dot16 /*mode*/,
                                    const MemoryOptions& /*options*/) {
  refuse();
}

Index misses_on_host(const Engine& /*engine*/) { return 0; }

std::optional<MemoryUse> memory_use(const Engine& /*engine*/) { return std::nullopt; }

Evaluator evaluator(Dot16 /*mode*/) { refuse(); }

std::shared_ptr<fp32::Machine> fp32_machine(Index /*device_bytes*/) { refuse(); }

Index peak_device_bytes(const fp32::Machine& /*machine*/) { return 0; }

std::vector<float> dot16_steps(Dot16 /*mode*/, std::span<const float> /*acc*/,
                               std::span<const float> /*a*/, std::span<const float> /*b*/) {
  refuse();
}

double pinned_bytes_per_second() { refuse(); }

Index device_bytes_in_use() { refuse(); }

Ceilings measure_ceilings() { refuse(); }

std::vector<Timing> time_attention() { refuse(); }

std::vector<Timing> time_few_row_products() { refuse(); }

std::vector<Timing> time_many_row_products() { refuse(); }

std::vector<Timing> time_indexer() { refuse(); }

}  // namespace step5::cuda
