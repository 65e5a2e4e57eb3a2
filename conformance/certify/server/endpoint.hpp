// A server that is started for one checkpoint, and is reached on loopback alone.
#pragma once

#include "conformance/certify/protocol/driver.hpp"
#include "conformance/certify/server/completion.hpp"

namespace step5::certify {

/// An InputError unless the command has {model} and {port} in it.
void require_placeholders(const CommandLine& command);

struct ServerAnswer {
  /// `unsupported` if the server calls a request bad, with a status from 400 to 499.
  Answer answer;
  std::vector<Completion> completions;  ///< one for each request, if the answer is done
};

class Endpoint {
 public:
  /// Starts the driver's command. It ends with this object.
  Endpoint(const Driver& driver, Path model, Index vocabulary);

  const Path& model() const { return model_; }

  /// Sends the requests in order, so many at once. The first call waits for the server to load.
  ServerAnswer complete(const std::vector<CompletionRequest>& requests, Index at_once,
                        const Path& log);

 private:
  const Driver& driver_;
  Path model_;
  Index vocabulary_;
  int port_;
  Process process_;
  bool has_loaded_ = false;
};

}  // namespace step5::certify
