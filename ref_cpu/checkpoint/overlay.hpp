// A port's own weights, laid over a model's or over nothing. docs/ports.md gives the format.
#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/model.hpp"

namespace step5 {

/// A tensor was read that neither the overlay nor the model under it has.
class MissingWeight : public InputError {
 public:
  using InputError::InputError;
};

/// "….moe.gate_proj.weight" and 7 give "….moe.experts.7.gate_proj.weight".
std::string expert_tensor_name(const std::string& stack, Index expert);

class Overlay : public WeightSource {
 public:
  /// `files` is a safetensors or GGUF file, a folder of them, or empty for none.
  Overlay(Path files, const Config& config, std::optional<Model> base);

  const Path& path() const { return path_; }
  /// Null over a bare config.
  const Model* base() const { return base_ ? &*base_ : nullptr; }
  /// One line for each kind of tensor that was left out.
  const std::vector<std::string>& warnings() const { return warnings_; }

  /// Whether the port gave the tensor, or any expert of the stack.
  bool supplies(const std::string& name) const { return pieces_.contains(name); }
  bool supplies(const std::string& stack, Index expert) const;
  bool supplies_every_expert(const std::string& stack) const;
  /// Whether the port gave dequantised experts for a stack that the model keeps in FP8.
  bool replaces_fp8(const std::string& stack) const;
  /// The type that a GGUF keeps the tensor in, such as "Q4_K"; empty for any other tensor.
  std::string_view gguf_type(const std::string& name) const;

  bool contains(const std::string& name) const override;
  void require(const TensorSpec& spec) const override;
  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override;
  void release_pages() const override;

 private:
  /// A tensor, or one expert's part of a stack.
  struct Piece {
    Matrix matrix;
    std::string origin;
    /// For a GGUF's tensor, whose `matrix` has only its size.
    std::string_view gguf_type;
    std::function<Matrix(Index first_row, Index rows)> decode;
  };

  void add_file(const Path& path, const std::map<std::string, Shape>& shapes);
  void add_gguf(const Path& path, const std::map<std::string, Shape>& shapes);
  void add_piece(const std::string& name, Index expert, Piece piece);
  void check_scales(const std::string& stack) const;
  Matrix read_piece(const TensorSpec& spec, Index expert, Index rows_each, Index first_row,
                    Index rows) const;
  void require_finite(const Piece& piece) const;

  Path path_;
  Config config_;
  std::optional<Model> base_;
  std::map<std::string, ExpertStack> base_stacks_;
  std::map<std::string, std::map<Index, Piece>> pieces_;  // by expert; 0 for other tensors
  std::vector<std::shared_ptr<const MappedFile>> files_;
  std::vector<std::string> unknown_;
  std::vector<std::string> warnings_;
  mutable std::shared_mutex mutex_;
  mutable std::set<const Piece*> finite_;
};

/// The model with the tensors in `files` in place of its own.
Model with_overlay(const Model& model, const Path& files);

/// Whether the path is a config.json, or a folder that has one and no weights.
bool is_bare_config(const Path& path);

/// A model that has only the tensors in `files`, which may be empty.
Model overlay_on_config(const Path& config, const Path& files);

/// How the port holds a weight: a GGUF's type, or else "NVFP4", "FP8", "BF16" or "F32" as the
/// checkpoint has it.
std::string_view weight_format(const Model& model, const ExpertStack& stack);

/// Null unless the model came from one of the two functions above.
const Overlay* overlay_of(const Model& model);

}  // namespace step5
