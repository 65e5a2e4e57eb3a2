// What a trace's files hold, before a config gives the tensors their meaning.
#pragma once

#include <memory>
#include <optional>

#include "golden/images.hpp"

namespace step5 {

/// One tensor that is neither an input nor a list of positions.
struct TraceTensor {
  const SafetensorsFile* file = nullptr;
  const StoredTensor* tensor = nullptr;
  /// Empty for a name that is no tap. `region_ids` counts as Tap::regions.
  std::optional<TapId> id;
  bool plain_region_ids = false;

  /// "file: tensor NAME", to start a message with.
  std::string origin() const;

  /// The position of each row, in stored order, by the rules of docs/traces.md. `total` is the
  /// number of rows that a complete tap has. Empty when no rule accounts for that many rows.
  std::optional<std::vector<Index>> positions(Index rows, Index total) const;
};

/// A safetensors file, or a folder of them.
class TraceFiles {
 public:
  /// `layers` numbers the taps after the last layer: see parse_tap().
  explicit TraceFiles(Path path, Index layers = after_any_layer);

  const Path& path() const { return path_; }
  /// Empty in a trace of the tower.
  const std::vector<Index>& tokens() const { return tokens_; }
  const std::optional<ImageInput>& image() const { return image_; }
  bool has_tile() const { return image_ && image_->is_tile(); }
  bool has_stages() const;
  const std::vector<TraceTensor>& tensors() const { return tensors_; }
  void release_pages() const;

 private:
  void add_file(const Path& path, Index layers);
  void add_image(ImageInput image);

  Path path_;
  std::vector<std::unique_ptr<SafetensorsFile>> files_;
  std::vector<Index> tokens_;
  Path tokens_from_;
  std::optional<ImageInput> image_;
  std::vector<TraceTensor> tensors_;
};

/// The part of the model that made the trace: the text model, with its prediction stages if the
/// trace has their taps, or the vision tower.
Model part_for(const Model& model, const TraceFiles& files);

/// An InputError unless the tensor has an integer type.
std::vector<Index> read_integers(const SafetensorsFile& file, const StoredTensor& tensor);

}  // namespace step5
