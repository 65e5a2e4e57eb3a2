// What a run reads of an image: one normalised tile for the vision tower, or the rows that replace
// the placeholders in a prompt.
#pragma once

#include <optional>

#include "fixtures/synthetic.hpp"
#include "ref_cpu/model/engine.hpp"

namespace step5 {

constexpr const char* pixels_name = "pixels";
constexpr const char* image_rows_name = "image_rows";

struct ImageInput {
  std::string name;  ///< one of the two above
  Shape shape;       ///< [channels, side, side] or [rows, hidden]
  std::vector<float> values;
  std::string origin;  ///< to start a message with

  bool is_tile() const { return name == pixels_name; }
  Index side() const { return shape.back(); }
  TensorSpec spec() const { return {name, DType::f32, shape}; }
  /// Whether the two are equal once they are rounded to BF16, as the model reads them.
  bool agrees_with(const ImageInput& other) const;
};

/// An InputError unless the tensor has the form of a tile, or of rows, and is finite.
ImageInput image_from(const SafetensorsFile& file, const StoredTensor& tensor, std::string name);

/// The tensor `pixels` of a file.
ImageInput read_tile(const Path& path);
/// The tensors `image_rows`, or a tower's `vision.image_rows`, of the files, one after the other.
ImageInput read_image_rows(const std::vector<Path>& paths);
/// Drawn from a seed. The rows are as many as `tokens` has placeholders.
ImageInput random_tile(Seed seed, Index pixels);
ImageInput random_image_rows(Seed seed, const Config& config, std::span<const Token> tokens);
/// The first of the rows: as many as `tokens` has placeholders. Empty if that is none.
std::optional<ImageInput> rows_for(ImageInput rows, const Config& config,
                                   std::span<const Token> tokens);
void write_image(const ImageInput& image, const Path& path);

/// For a tower's config, a row of pixels for each patch. Otherwise the image rows at the positions
/// of the placeholders, of which there must be as many.
Rows placed(const ImageInput& image, const Config& config, std::span<const Token> tokens);

/// A file for these taps that already holds what the run read.
class TraceWriter : public SafetensorsWriter {
 public:
  TraceWriter(const Path& path, std::vector<TensorSpec> taps, const Config& config,
              std::span<const Token> tokens, const std::optional<ImageInput>& image);
};

/// A tower has no tokens. These stand in for them: the numbers of its patches.
std::vector<Token> patch_numbers(const Config& config);

}  // namespace step5
