// The project's own back ends, by name.
#pragma once

#include "ref_cuda/cuda.hpp"

namespace step5 {

enum class Backend { scalar, cpu, cuda, cuda_emulated };

constexpr Backend all_backends[] = {Backend::scalar, Backend::cpu, Backend::cuda,
                                    Backend::cuda_emulated};

std::string_view name_of(Backend backend);
/// An InputError for an unknown name.
Backend backend_named(std::string_view name);

cuda::Dot16 dot16_of(Backend backend);

/// Empty when the back end can run on this machine.
std::string unavailable_reason(Backend backend);
/// An EnvironmentError with that reason.
void require_available(Backend backend);

std::unique_ptr<Engine> make_engine(Backend backend, const Model& model);
Evaluator make_evaluator(Backend backend);
/// For CheckOptions::machine; null on the CPU. `device_bytes` is for it and an evaluator together,
/// and 0 stands for what is free.
std::shared_ptr<fp32::Machine> make_machine(Backend backend, Index device_bytes = 0);

}  // namespace step5
