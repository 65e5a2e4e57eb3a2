#include "ref_cpu/model/engine.hpp"

#include <array>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/model/inputs.hpp"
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

bool TapCopy::wants(TapId tap, Index position) const {
  return !wanted_among(tap, {position}).empty();
}

bool TapCopy::may_want(TapId tap) const {
  return tap == tap_ || (rest_ != nullptr && rest_->may_want(tap));
}

Positions TapCopy::wanted_among(TapId tap, const Positions& positions) const {
  Positions theirs = rest_ != nullptr ? rest_->wanted_among(tap, positions) : Positions();
  if (tap != tap_) return theirs;
  return united(theirs, {std::ranges::lower_bound(positions, first_), positions.end()});
}

void TapCopy::take(TapId tap, const Rows& rows) {
  if (tap != tap_) return rest_->take(tap, rows);
  rows_.append(rows);
  rows_.drop_before(first_);
  const Positions theirs =
      rest_ != nullptr ? rest_->wanted_among(tap, rows.positions()) : Positions();
  if (!theirs.empty()) rest_->take(tap, rows.select(theirs));
}

std::vector<float> Engine::feed(std::span<const Token> tokens, std::span<const Index> passes,
                                TapSink* sink) {
  if (model_.config.is_tower())
    throw InputError("{}: is a vision tower, expected a text model for tokens", model_.name);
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
      columns.push_back(
          with_images(token_rows(tokens.subspan(done, count), position_ + done), images_));
    }
  }
  NoTaps no_taps;
  TapSink& taps = sink != nullptr ? *sink : no_taps;
  std::vector<float> logits =
      model_.stages.empty() ? advance(columns, taps) : advance_with_stages(columns, taps);
  position_ += done;
  last_pass_ = columns.back().position(0);
  return logits;
}

std::vector<float> Engine::feed(std::span<const Token> tokens, TapSink* sink) {
  return feed(tokens, std::array<Index, 1>{std::ssize(tokens)}, sink);
}

std::vector<float> Engine::advance_with_stages(const std::vector<Rows>& passes, TapSink& sink) {
  const Index layers = std::ssize(model_.layers);
  TapCopy last_output({layers - 1, Tap::out}, 0, &sink);
  std::vector<float> logits = advance(passes, last_output);
  stage_inputs_.resize(model_.stages.size() + 1);
  stage_inputs_[0].append(
      whole_run_ != nullptr && whole_run_->layer == layers
          ? whole_run_->residual(position_range(0, passes.back().positions().back() + 1))
          : std::move(last_output.rows()));
  for (Index stage = 0; stage < std::ssize(model_.stages); ++stage) {
    for (const Rows& pass : passes) feed_stage(stage, pass, sink);
    stage_inputs_[stage].drop_before(passes.back().position(0) - stage - 1);
  }
  stage_inputs_.back() = {};
  return logits;
}

void Engine::feed_stage(Index stage, const Rows& pass, TapSink& sink) {
  Rows tokens = pass;
  tokens.drop_before(stage + 1);
  if (tokens.size() == 0) return;
  TapCopy output({first_stage_layer + stage, Tap::out}, 0, &sink);
  advance_stage(stage, tokens, stage_inputs_[stage].select(shifted(tokens.positions(), -stage - 1)),
                output);
  stage_inputs_[stage + 1].append(output.rows());
}

void Engine::cut_stage_inputs(Index position) {
  for (Index stage = 0; stage < std::ssize(stage_inputs_); ++stage)
    stage_inputs_[stage].drop_from(position - stage);
}

// Stage K takes the next token and the drafts so far as if they had been fed, and then forgets
// them.
std::vector<Token> Engine::draft(Token next, Index count) {
  if (count < 0 || count > std::ssize(model_.stages) || position_ == 0) {
    throw InputError(
        "{}: cannot make {} drafts, expected a prompt and at most {}, one for each "
        "prediction stage",
        model_.name, count, model_.stages.size());
  }
  std::vector<Token> tokens =
      checked_tokens(model_.config, std::array<Index, 1>{next}, model_.name, position_);
  for (Index stage = 0; stage < count; ++stage) {
    TapCopy logits({first_stage_layer + stage, Tap::logits}, position_ - 1, nullptr);
    feed_stage(stage, token_rows(tokens, position_), logits);
    tokens.push_back(greedy_token(logits.rows()[0]));
  }
  last_pass_ = position_;
  roll_back(position_);
  return {tokens.begin() + 1, tokens.end()};
}

Rows Engine::encode(const Rows& patches, TapSink* sink) {
  const Config& config = model_.config;
  if (!config.is_tower() || patches.positions() != position_range(0, config.max_positions) ||
      patches.width() != config.parts.tower.patch_values()) {
    throw InputError("{}: cannot encode {} patches of {} values, expected the tower of such a tile",
                     model_.name, patches.size(), patches.width());
  }
  TapCopy result(output_tap(config, Tap::vision_image_rows), 0, sink);
  run_tower(patches, result);
  return std::move(result.rows());
}

std::vector<float> Engine::run_whole(std::span<const Token> tokens, std::span<const Index> passes,
                                     TapSink* sink, const Resumption& from, Rows images) {
  if (from.layer < 0 || from.layer > std::ssize(model_.layers) ||
      (from.layer > 0) != static_cast<bool>(from.residual)) {
    throw InputError("{}: cannot resume at layer {}, expected 1 to {} and the residual before it",
                     model_.name, from.layer, model_.layers.size());
  }
  reset(std::move(images));
  whole_run_ = &from;
  const auto leave = [](Engine* engine) {
    engine->whole_run_ = nullptr;
    engine->reset();
  };
  const std::unique_ptr<Engine, decltype(leave)> on_exit(this);
  return feed(tokens, passes, sink);
}

void Engine::reset() { reset({}); }

void Engine::reset(Rows images) {
  if (images.size() > 0 && images.width() != model_.config.hidden) {
    throw InputError("{}: image rows are {} wide, expected {}", model_.name, images.width(),
                     model_.config.hidden);
  }
  clear_caches();
  position_ = last_pass_ = 0;
  images_ = std::move(images);
  stage_inputs_.clear();
}

void Engine::roll_back(Index position) {
  if (position < last_pass_ || position > position_) {
    throw InputError("{}: cannot roll back to position {}, expected {} to {}, within the last pass",
                     model_.name, position, last_pass_, position_);
  }
  cut_caches(position);
  cut_stage_inputs(position);
  position_ = position;
}

SavedSequence Engine::save() const {
  SavedSequence saved;
  saved.engine_ = this;
  saved.position_ = position_;
  saved.last_pass_ = last_pass_;
  saved.caches_ = copy_caches();
  saved.images_ = images_;
  saved.stage_inputs_ = stage_inputs_;
  return saved;
}

void Engine::restore(const SavedSequence& saved) {
  if (saved.engine_ != this)
    throw InputError("{}: cannot restore a sequence, expected one that this engine saved",
                     model_.name);
  set_caches(saved.caches_);
  position_ = saved.position_;
  last_pass_ = saved.last_pass_;
  images_ = saved.images_;
  stage_inputs_ = saved.stage_inputs_;
}

void Engine::advance_stage(Index /*stage*/, const Rows& /*tokens*/, const Rows& /*previous*/,
                           TapSink& /*sink*/) {
  throw InputError("this engine cannot run prediction stages");
}
void Engine::run_tower(const Rows& /*patches*/, TapSink& /*sink*/) {
  throw InputError("this engine cannot run the vision tower");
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

Token greedy_token(std::span<const float> logits) {
  return static_cast<Token>(std::ranges::max_element(logits) - logits.begin());
}

Rows token_rows(std::span<const Token> tokens, Index first_position) {
  Rows rows(position_range(first_position, first_position + std::ssize(tokens)), 1);
  std::ranges::copy(tokens, rows.values().begin());
  return rows;
}

}  // namespace step5
