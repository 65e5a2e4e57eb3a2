// The interface of a back end.
#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <string_view>

#include "ref_cpu/checkpoint/model.hpp"
#include "ref_cpu/model/rows.hpp"
#include "ref_cpu/model/taps.hpp"

namespace step5 {

using Token = std::int32_t;

/// Receives taps while the model runs. A tap's rows arrive in ascending order.
class TapSink {
 public:
  virtual ~TapSink() = default;

  virtual bool wants(TapId tap, Index position) const = 0;
  virtual void take(TapId tap, const Rows& rows) = 0;
  /// False spares the engine asking wants() at every position.
  virtual bool may_want(TapId /*tap*/) const { return true; }

  /// Those of the positions that wants() accepts. Engines ask this once for each tap and pass.
  virtual Positions wanted_among(TapId tap, const Positions& positions) const;
};

/// Keeps one tap's rows from some position on, and shows `rest`, which may be null, what it wants.
class TapCopy : public TapSink {
 public:
  TapCopy(TapId tap, Index first, TapSink* rest) : tap_(tap), first_(first), rest_(rest) {}

  bool wants(TapId tap, Index position) const override;
  void take(TapId tap, const Rows& rows) override;
  bool may_want(TapId tap) const override;
  Positions wanted_among(TapId tap, const Positions& positions) const override;

  Rows& rows() { return rows_; }

 private:
  TapId tap_;
  Index first_;
  TapSink* rest_;
  Rows rows_;
};

/// Where a run takes up the work of an earlier one.
struct Resumption {
  Index layer = 0;  ///< the first to run; the number of layers if only the logits are left
  /// `out` of the layer before. Without it the run starts from the tokens.
  std::function<Rows(const Positions&)> residual;
};

/// A copy of a sequence's caches. It must not outlive the engine that made it.
class SavedSequence {
 public:
  Index position() const { return position_; }

 private:
  friend class Engine;

  const void* engine_ = nullptr;
  Index position_ = 0;
  Index last_pass_ = 0;
  std::any caches_;
  Rows images_;
  std::vector<Rows> stage_inputs_;
};

/// Runs one sequence and keeps its caches. The model must outlive the engine. If it has prediction
/// stages, each feed also computes those of their rows whose tokens are then known.
class Engine {
 public:
  explicit Engine(const Model& model) : model_(model) {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  /// Continues the sequence and returns the last position's logits. `passes` says how many tokens
  /// go through the model together, pass by pass; it changes no bit of any result. After any error
  /// but a refused request, the engine needs a reset().
  std::vector<float> feed(std::span<const Token> tokens, std::span<const Index> passes,
                          TapSink* sink = nullptr);
  /// In one pass.
  std::vector<float> feed(std::span<const Token> tokens, TapSink* sink = nullptr);

  /// Runs a new sequence that nothing will follow. Each layer is finished for all tokens before the
  /// next begins, and its caches are then dropped, so memory does not grow with the layers.
  std::vector<float> run_whole(std::span<const Token> tokens, std::span<const Index> passes,
                               TapSink* sink = nullptr, const Resumption& from = {},
                               Rows images = {});

  /// Starts a new sequence. Weights stay loaded.
  void reset();
  /// The same, where `images` take the place of the tokens' embeddings at their positions.
  void reset(Rows images);

  /// What the first `count` prediction stages expect after `next`, the token to be fed next. Each
  /// takes its largest logit. Nothing that was fed before can be rolled back afterwards.
  std::vector<Token> draft(Token next, Index count);

  /// For a model from tower_of(): one tile's image rows, from a row of pixels for each patch.
  Rows encode(const Rows& patches, TapSink* sink = nullptr);

  /// Forgets the tokens from `position` on, such as rejected drafts. They must all be of the last
  /// pass, since a window keeps no more.
  void roll_back(Index position);

  /// With these one engine can take several sequences in turn, or go on from one prefix twice.
  SavedSequence save() const;
  void restore(const SavedSequence& saved);

  const Model& model() const { return model_; }
  Index position() const { return position_; }

 protected:
  /// Each pass is an input of Embed.
  virtual std::vector<float> advance(const std::vector<Rows>& passes, TapSink& sink) = 0;
  virtual void clear_caches() = 0;
  // By default these are refused.
  /// `tokens` is a pass as for advance(), and `previous` the residual at the stage's own rows. Only
  /// the logits that the sink wants are computed.
  virtual void advance_stage(Index stage, const Rows& tokens, const Rows& previous, TapSink& sink);
  virtual void run_tower(const Rows& patches, TapSink& sink);
  virtual void cut_caches(Index position);
  virtual std::any copy_caches() const;
  virtual void set_caches(const std::any& copy);

  /// Null unless advance() works for run_whole().
  const Resumption* whole_run() const { return whole_run_; }
  /// Those that the passes hold too.
  const Rows& images() const { return images_; }

 private:
  std::vector<float> advance_with_stages(const std::vector<Rows>& passes, TapSink& sink);
  void feed_stage(Index stage, const Rows& pass, TapSink& sink);
  void cut_stage_inputs(Index position);

  const Model& model_;
  Index position_ = 0;
  Index last_pass_ = 0;  // where it began
  Rows images_;
  /// For each stage, the latest rows of the residual before it. It lags one row behind them.
  std::vector<Rows> stage_inputs_;
  const Resumption* whole_run_ = nullptr;
};

/// The first `prefill` tokens in passes of at most `chunk`, and the rest one by one.
std::vector<Index> prefill_then_decode(Index tokens, Index prefill, Index chunk = INT64_MAX);

/// Refuses an empty sequence, one that would pass the context when it starts at `first_position`,
/// and ids outside the vocabulary, with an InputError that starts with `origin`.
std::vector<Token> checked_tokens(const Config& config, std::span<const Index> ids,
                                  std::string_view origin, Index first_position = 0);
void check_length(const Config& config, Index tokens, std::string_view origin);

/// The largest logit's id, the lowest among equals.
Token greedy_token(std::span<const float> logits);

/// Token ids as the input of Embed.
Rows token_rows(std::span<const Token> tokens, Index first_position);

}  // namespace step5
