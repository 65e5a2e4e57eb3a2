// Runs sequences through libllama, and dumps its tensors as traces.
#pragma once

#include <llama-cpp.h>

#include "conformance/certify/protocol/job.hpp"

namespace step5::llama {

struct Settings {
  ggml_type keys = GGML_TYPE_F16;
  ggml_type values = GGML_TYPE_F16;
  bool flash_attention = true;
};

/// They share one context. Their prompts go through together, and then their decode steps.
void run_sequences(llama_model& model, const Config& config, const Settings& settings,
                   const std::vector<certify::Sequence>& sequences);

}  // namespace step5::llama
