// Requests to /v1/completions, and the replies of llama-server, vLLM and SGLang.
#pragma once

#include "ref_cpu/model/engine.hpp"

namespace step5::certify {

struct CompletionRequest {
  std::vector<Token> prompt;
  Index max_tokens = 1;
};

/// One generated token.
struct Prediction {
  std::vector<float> log_probabilities;  ///< by id
  std::optional<Token> chosen;
};

using Completion = std::vector<Prediction>;

/// Asks for greedy tokens, each with the whole distribution.
std::string request_body(const CompletionRequest& request, const Path& model, Index vocabulary);

/// An InputError unless there is a token, and each has a log-probability for every id.
Completion parse_completion(std::string_view body, Index vocabulary);

}  // namespace step5::certify
