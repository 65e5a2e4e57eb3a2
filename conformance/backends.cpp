#include "conformance/backends.hpp"

#include <array>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/scalar/scalar.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5 {
namespace {

bool on_device(Backend backend) { return backend >= Backend::cuda; }

}  // namespace

std::string_view name_of(Backend backend) {
  constexpr std::array<std::string_view, 4> names{"scalar", "cpu", "cuda", "cuda-emulated"};
  return names.at(static_cast<int>(backend));
}

Backend backend_named(std::string_view name) {
  for (const Backend backend : all_backends) {
    if (name_of(backend) == name) return backend;
  }
  throw InputError("back end \"{}\" is unknown, expected scalar, cpu, cuda or cuda-emulated",
                   printable(name));
}

cuda::Dot16 dot16_of(Backend backend) {
  return backend == Backend::cuda_emulated ? cuda::Dot16::emulated : cuda::Dot16::probed;
}

std::string unavailable_reason(Backend backend) {
  return on_device(backend) ? cuda::unavailable_reason() : "";
}

void require_available(Backend backend) {
  const std::string reason = unavailable_reason(backend);
  if (reason.empty()) return;
  throw EnvironmentError("the {} back end cannot run: {}", name_of(backend), reason);
}

std::unique_ptr<Engine> make_engine(Backend backend, const Model& model) {
  if (on_device(backend)) return cuda::make_engine(model, dot16_of(backend));
  return make_host_engine(model, make_evaluator(backend));
}

Evaluator make_evaluator(Backend backend) {
  if (on_device(backend)) return cuda::evaluator(dot16_of(backend));
  return backend == Backend::scalar ? scalar::evaluate : cpu::evaluator();
}

std::shared_ptr<fp32::Machine> make_machine(Backend backend, Index device_bytes) {
  if (backend < Backend::cuda) return nullptr;
  require_available(backend);
  return cuda::fp32_machine(device_bytes);
}

}  // namespace step5
