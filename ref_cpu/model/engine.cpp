#include "ref_cpu/model/engine.hpp"

#include <array>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/model/passes.hpp"

namespace step5 {
namespace {

class NoTaps : public TapSink {
 public:
  bool wants(TapId /*tap*/, Index /*position*/) const override { return false; }
  void take(TapId /*tap*/, const Rows& /*rows*/) override {}
  bool may_want(TapId /*tap*/) const override { return false; }
};

}  // namespace

Positions TapSink::wanted_among(TapId tap, const Positions& positions) const {
  Positions wanted;
  if (!may_want(tap)) return wanted;
  for (const Index position : positions) {
    if (wants(tap, position)) wanted.push_back(position);
  }
  return wanted;
}

std::vector<float> Engine::feed(std::span<const Token> tokens, std::span<const Index> passes,
                                TapSink* sink) {
  checked_tokens(model_.config, std::vector<Index>(tokens.begin(), tokens.end()), model_.name,
                 position_);
  if (std::reduce(passes.begin(), passes.end()) != std::ssize(tokens) ||
      std::ranges::min(passes) < 1) {
    throw InputError("{}: expected passes of at least one token that add up to {}", model_.name,
                     tokens.size());
  }

  std::vector<Rows> columns;
  Index done = 0;
  for (const Index pass : passes) {
    for (const Index end = done + pass; done < end; done += columns.back().size()) {
      const Index count = std::min(longest_pass, end - done);
      columns.push_back(token_rows(tokens.subspan(done, count), position_ + done));
    }
  }
  NoTaps no_taps;
  std::vector<float> logits = advance(columns, sink != nullptr ? *sink : no_taps);
  position_ += done;
  last_pass_ = columns.back().position(0);
  return logits;
}

std::vector<float> Engine::feed(std::span<const Token> tokens, TapSink* sink) {
  return feed(tokens, std::array<Index, 1>{std::ssize(tokens)}, sink);
}

std::vector<float> Engine::run_whole(std::span<const Token> tokens, std::span<const Index> passes,
                                     TapSink* sink, const Resumption& from) {
  if (from.layer < 0 || from.layer > std::ssize(model_.layers) ||
      (from.layer > 0) != static_cast<bool>(from.residual)) {
    throw InputError("{}: cannot resume at layer {}, expected 1 to {} and the residual before it",
                     model_.name, from.layer, model_.layers.size());
  }
  reset();
  whole_run_ = &from;
  const auto leave = [](Engine* engine) {
    engine->whole_run_ = nullptr;
    engine->reset();
  };
  const std::unique_ptr<Engine, decltype(leave)> on_exit(this);
  return feed(tokens, passes, sink);
}

void Engine::reset() {
  clear_caches();
  position_ = last_pass_ = 0;
}

void Engine::roll_back(Index position) {
  if (position < last_pass_ || position > position_) {
    throw InputError("{}: cannot roll back to position {}, expected {} to {}, within the last pass",
                     model_.name, position, last_pass_, position_);
  }
  cut_caches(position);
  position_ = position;
}

SavedSequence Engine::save() const {
  SavedSequence saved;
  saved.engine_ = this;
  saved.position_ = position_;
  saved.last_pass_ = last_pass_;
  saved.caches_ = copy_caches();
  return saved;
}

void Engine::restore(const SavedSequence& saved) {
  if (saved.engine_ != this)
    throw InputError("{}: cannot restore a sequence, expected one that this engine saved",
                     model_.name);
  set_caches(saved.caches_);
  position_ = saved.position_;
  last_pass_ = saved.last_pass_;
}

void Engine::cut_caches(Index /*position*/) { throw InputError("this engine cannot roll back"); }
std::any Engine::copy_caches() const { throw InputError("this engine cannot save a sequence"); }
void Engine::set_caches(const std::any& /*copy*/) {
  throw InputError("this engine cannot restore a sequence");
}

std::vector<Index> prefill_then_decode(Index tokens, Index prefill, Index chunk) {
  prefill = std::min(prefill, tokens);
  std::vector<Index> passes;
  for (Index done = 0; done < tokens; done += passes.back()) {
    passes.push_back(std::max<Index>(std::min(chunk, prefill - done), 1));
  }
  return passes;
}

void check_length(const Config& config, Index tokens, std::string_view origin) {
  if (tokens <= config.max_positions) return;
  throw InputError("{}: {} tokens pass the context, expected at most {} (max_position_embeddings)",
                   origin, tokens, config.max_positions);
}

std::vector<Token> checked_tokens(const Config& config, std::span<const Index> ids,
                                  std::string_view origin, Index first_position) {
  if (ids.empty()) throw InputError("{}: has no tokens, expected at least one", origin);
  check_length(config, first_position + std::ssize(ids), origin);
  for (Index i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] >= 0 && ids[i] < config.vocabulary) continue;
    throw InputError("{}: token {} at position {} is outside the vocabulary, expected 0 to {}",
                     origin, ids[i], first_position + i, config.vocabulary - 1);
  }
  return {ids.begin(), ids.end()};
}

Rows token_rows(std::span<const Token> tokens, Index first_position) {
  Rows rows(position_range(first_position, first_position + std::ssize(tokens)), 1);
  std::ranges::copy(tokens, rows.values().begin());
  return rows;
}

}  // namespace step5
