// A recording that goes through the model layer by layer, and can stop between any two.
#pragma once

#include "conformance/resume/progress.hpp"
#include "golden/recorder.hpp"

namespace step5::resume {

/// Stands between the engine and a Recorder, and sees a layer end with the last row of its `out`.
class Recording : private TapSink {
 public:
  /// Told of each layer as it begins, with how many steps are done and how many there are.
  using OnLayer = std::function<void(const std::string& name, Index done, Index total)>;

  /// With an empty `folder` no progress is kept. The model and the tokens must outlive this object.
  Recording(const Model& model, std::span<const Token> tokens, const Selection& selection,
            const Path& trace, const Path& folder, const std::optional<ImageInput>& image = {});

  /// A line that says where the run goes on. Empty if it starts anew.
  std::string notice() const;
  /// Runs the layers that are left, and commits the trace.
  Digest run(Engine& engine, std::span<const Index> passes, OnLayer on_layer);
  /// Once the digest is safe too.
  void remove_progress() const;

 private:
  bool wants(TapId tap, Index position) const override;
  bool may_want(TapId tap) const override;
  Positions wanted_among(TapId tap, const Positions& positions) const override;
  void take(TapId tap, const Rows& rows) override;

  Path draft() const;
  Path residual_before(Index layer) const;
  TensorSpec residual_spec() const;
  void restore(const JsonField& state);
  void add_to_residual(Index next_layer, const Rows& rows);
  void save(Index next_layer);
  void show(Index layer);

  const Config& config_;
  std::span<const Token> tokens_;
  Rows image_rows_;
  std::optional<ProgressFolder> folder_;
  std::optional<Recorder> recorder_;
  Index first_layer_ = 0;
  std::optional<SafetensorsWriter> residual_;
  OnLayer on_layer_;
};

}  // namespace step5::resume
