#include "conformance/suites/stored_runs.hpp"

#include <fmt/core.h>

#include "fixtures/fixtures.hpp"
#include "golden/recorder.hpp"

namespace step5 {

Outcome check_stored_run(const Path& digest, Backend backend) {
  Digest stored = read_digest(digest);
  const Model model = open_model(stored.provenance["model"]);
  check_length(model.config, stored.tokens, digest.string());
  const std::vector<Token> tokens = random_tokens(model.config, seed_of(model), stored.tokens);
  const std::vector<Index> passes =
      prefill_then_decode(stored.tokens, std::atoll(stored.provenance["prefill"].c_str()));

  Recorder recorder(model.config, tokens, {});
  const Digest found =
      recorder.finish(make_engine(backend, model)->feed(tokens, passes, &recorder));
  std::vector<std::string> moved = differing_taps(stored, found);
  if (found.tokens_hash != stored.tokens_hash) moved.insert(moved.begin(), "tokens");
  if (found.logits_hash != stored.logits_hash) moved.emplace_back("logits_hash");

  return {"hashes " + digest.stem().string(), std::string(name_of(backend)),
          Outcome::passed_if(moved.empty()),
          moved.empty() ? fmt::format("{} taps over {} tokens, logits {}", found.taps.size(),
                                      found.tokens, found.logits_hash)
                        : fmt::format("{} hashes differ, first {}", moved.size(), moved.front())};
}

}  // namespace step5
