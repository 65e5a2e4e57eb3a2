// Converts an FP8 or BF16 checkpoint to NVFP4. docs/checkpoints.md describes the result.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ref_cpu/base/file.hpp"

namespace step5::converter {

enum class Recipe {
  experts,  ///< StepFun's: the routed experts, but for the layers that the release keeps in BF16
  all,      ///< every routed expert, and the attention, dense and shared-expert matrices
};

std::string_view name_of(Recipe recipe);
/// An InputError for an unknown name.
Recipe recipe_named(std::string_view name);

/// What quantising did to one matrix or stack.
struct TensorReport {
  std::string name;
  std::string from;  ///< "FP8" or "BF16"
  Index weights = 0;
  double relative_error = 0;        ///< ‖w − ŵ‖ / ‖w‖
  double worst_relative_error = 0;  ///< the same for the worst expert
  double largest_error = 0;         ///< of |w − ŵ|
};

struct Conversion {
  std::vector<TensorReport> tensors;
  Index shards = 0;
  Index shards_reused = 0;  ///< left by an earlier run, and verified
  Index bytes = 0;
  std::vector<std::string> left_out;  ///< what the source's folder holds and the new one does not
};

struct Options {
  Recipe recipe = Recipe::experts;
  /// Called as each stage advances, with the bytes done and the bytes in all.
  std::function<void(std::string_view stage, Index done, Index total)> progress;
};

/// `model` is a checkpoint folder or synth:FIXTURE[:SEED], and is only read. `out` is a new or
/// empty folder, or one where the same conversion was begun.
Conversion convert(const std::string& model, const Path& out, const Options& options = {});

/// Replaces the folder's checkpoint. A source shard is removed once all that is made from it has
/// been synced and read back. Call it again to finish an interrupted conversion.
Conversion convert_in_place(const Path& folder, const Options& options = {});

}  // namespace step5::converter
