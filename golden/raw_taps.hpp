// A trace's taps as rows, without a config: for comparing and hashing runs of one engine.
#pragma once

#include "golden/digest.hpp"
#include "golden/trace_files.hpp"

namespace step5 {

class RawTaps {
 public:
  struct Row {
    const std::byte* data;
    DType type;
    Index width;

    /// Floats and ids alike.
    std::vector<double> values() const;
  };

  /// By position. A tap whose rows cannot be placed is numbered along its first axis.
  using TapRows = std::map<Index, Row>;

  explicit RawTaps(const Path& path);

  const std::map<TapId, TapRows>& taps() const { return taps_; }
  /// Tensors that are no taps.
  const std::vector<std::string>& ignored() const { return ignored_; }

  /// Equal to the digest that `record` writes beside the same trace.
  Digest digest() const;

 private:
  TraceFiles files_;
  std::map<TapId, TapRows> taps_;
  std::vector<std::string> ignored_;
};

}  // namespace step5
