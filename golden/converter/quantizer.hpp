// Quantises projections one matrix at a time, so that memory does not grow with a stack.
#pragma once

#include "golden/converter/recipe.hpp"

namespace step5::converter {

class Quantizer {
 public:
  struct Hooks {
    /// Names the file that holds a tensor, for errors.
    std::function<std::string(const std::string& tensor)> origin_of;
    /// Called after each pass over a matrix, with how many of the source's bytes are now finished.
    std::function<void(Index bytes)> advance;
  };
  /// Takes the next bytes of a tensor.
  using Sink = std::function<void(const std::string& tensor, std::span<const std::byte> bytes)>;

  explicit Quantizer(Hooks hooks) : hooks_(std::move(hooks)) {}

  /// An InputError if an FP8 scale is NaN or infinite. It reads the scales alone.
  void check_scales(const Projection& projection) const;
  /// Writes every tensor of target.results(). An InputError if a weight is not finite.
  TensorReport quantize(const Target& target, const Sink& sink);

 private:
  /// The largest |w| of each matrix.
  const std::vector<float>& magnitudes(const Projection& projection);
  std::vector<float> global_scales(const Target& target);

  Hooks hooks_;
  std::map<std::string, std::vector<float>> magnitudes_;
};

}  // namespace step5::converter
