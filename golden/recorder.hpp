// Turns a run into a trace file and a digest.
#pragma once

#include <optional>

#include "golden/digest.hpp"
#include "golden/hash.hpp"
#include "golden/images.hpp"
#include "ref_cpu/model/engine.hpp"

namespace step5 {

constexpr int trace_version = 1;

/// What to record. The default is every tap, and the last row of each `logits`.
struct Selection {
  /// Shell patterns, matched against "layers.3.q_proj" and against "q_proj". Empty for all.
  std::vector<std::string> globs;
  std::optional<Positions> rows;
  /// With `rows`: keep every row of the taps that later positions look back on.
  bool history = false;
  /// With `rows`: keep every row of these taps too.
  std::set<TapId> whole;
  /// Keep the last row of `logits`, whatever `rows` says.
  bool last_logits_only = false;
  /// The tokens before this one come from a cache, and have no rows.
  Index first_position = 0;
};

class Recorder : public TapSink {
 public:
  /// With an empty `trace_path`, only the digest is made. With a `draft`, the trace grows in that
  /// file, where a later Recorder with the same arguments can finish it. `image` goes into the
  /// trace; the `tokens` of a tile are patch_numbers().
  Recorder(const Config& config, std::span<const Token> tokens, const Selection& selection,
           const Path& trace_path = {}, Path draft = {},
           const std::optional<ImageInput>& image = {});

  bool wants(TapId tap, Index position) const override;
  void take(TapId tap, const Rows& rows) override;
  /// In a subclass these two follow its wants(), unless it overrides them with something quicker.
  bool may_want(TapId tap) const override;
  Positions wanted_among(TapId tap, const Positions& positions) const override;

  /// Syncs the draft, and returns the hashes of the taps before `layer`, which must be complete.
  Digest suspend(Index layer) const;
  /// Takes over what suspend() returned. An InputError unless the draft still holds those values.
  void resume(Index layer, Digest finished);

  /// Commits the trace. `logits` is what the engine returned: for a tile, its image rows.
  Digest finish(std::span<const float> logits);

 private:
  struct Recorded {
    std::optional<Positions> rows;  // empty for all
    Hasher hasher;
  };

  void open_trace(const Path& path, std::span<const Token> tokens,
                  const std::optional<ImageInput>& image, const Selection& selection);
  Digest digest_before(Index layer) const;

  const Config& config_;
  Index token_count_;
  std::map<TapId, Recorded> taps_;
  std::optional<SafetensorsWriter> file_;
  Path draft_;
  Digest of_input_;
  Digest resumed_;
};

/// Runs the tower on a tile, and finishes the recorder.
Digest record_tile(Engine& engine, const ImageInput& tile, Recorder& recorder);

}  // namespace step5
