#include "conformance/suites/stored_runs.hpp"

#include <fmt/core.h>

#include "fixtures/fixtures.hpp"
#include "golden/recorder.hpp"
#include "ref_cpu/checkpoint/parts.hpp"

namespace step5 {

namespace {

Digest run_tile(const Model& text, Index pixels, Backend backend) {
  const Model model = tower_of(text, pixels);
  const ImageInput tile = random_tile(seed_of(model), pixels);
  Recorder recorder(model.config, patch_numbers(model.config), {}, {}, {}, tile);
  return record_tile(*make_engine(backend, model), tile, recorder);
}

Digest run_again(Digest stored, const Path& origin, Backend backend) {
  const Model text = open_model(stored.provenance["model"]);
  const TapId last = stored.taps.empty() ? TapId{} : stored.taps.rbegin()->first;
  if (is_in_tower(last.tap)) return run_tile(text, stored.tokens, backend);

  const Model model = last.mtp() ? with_stages(text) : text;
  check_length(model.config, stored.tokens, origin.string());
  const std::vector<Token> tokens = random_tokens(model.config, seed_of(model), stored.tokens);
  const std::vector<Index> passes =
      prefill_then_decode(stored.tokens, std::atoll(stored.provenance["prefill"].c_str()));
  Recorder recorder(model.config, tokens, {});
  return recorder.finish(make_engine(backend, model)->feed(tokens, passes, &recorder));
}

}  // namespace

Outcome check_stored_run(const Path& digest, Backend backend) {
  const Digest stored = read_digest(digest);
  const Digest found = run_again(stored, digest, backend);
  const bool is_tile = is_in_tower(found.taps.begin()->first.tap);
  std::vector<std::string> moved = differing_taps(stored, found);
  if (found.tokens_hash != stored.tokens_hash) moved.insert(moved.begin(), "tokens");
  if (found.logits_hash != stored.logits_hash) moved.emplace_back("logits_hash");

  return {"hashes " + digest.stem().string(), std::string(name_of(backend)),
          Outcome::passed_if(moved.empty()),
          moved.empty() ? fmt::format("{} taps over {} {} {}", found.taps.size(), found.tokens,
                                      is_tile ? "pixels squared, image rows" : "tokens, logits",
                                      found.logits_hash)
                        : fmt::format("{} hashes differ, first {}", moved.size(), moved.front())};
}

}  // namespace step5
