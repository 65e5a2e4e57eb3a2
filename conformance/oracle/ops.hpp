// The model's ops for the FP64 oracle. Their fields say what a port does differently; the defaults
// are the specification. A new fault needs no new field: see conformance/faults/edits.hpp.
#pragma once

#include <functional>
#include <optional>

#include "conformance/oracle/coding.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/model/ops.hpp"
#include "ref_cpu/model/rows.hpp"
#include "ref_cpu/model/taps.hpp"

namespace step5::oracle {

/// A sum whose parts are taken on different ranks, rounded, and then added in that format.
struct AllReduce {
  Format format = f32;
  Index ranks = 1;

  bool operator==(const AllReduce&) const = default;
  /// What it adds to a sum whose terms' squares add up to `squares`.
  double variance(double sum, double squares) const {
    if (format == f32) return 0;
    return static_cast<double>(ranks) * std::ldexp(sum * sum + squares, -2 * format.digits) / 3;
  }
};

/// How stored weights become real ones. The default leaves them as they are.
struct ScaleGrid {
  std::vector<float> scales{1.0F};
  Index output_stride = 0;
  Index input_stride = 0;
  Format scaled = f32;  ///< of weight · scale
  bool swaps_pairs = false;

  /// Before scaling.
  std::vector<float> stored_row(const Matrix& matrix, Index row) const;
  float operator()(Index output, Index input_block) const {
    return scales[output / fp8_block * output_stride + input_block * input_stride];
  }
};

/// The ways to misread NVFP4.
struct Nvfp4Reading {
  bool swaps_nibbles = false;
  bool inverts_global_scale = false;

  /// For one matrix of a weight in any format but FP8.
  ScaleGrid scales_of(const Weight& weight, Index matrix, Format scaled) const;
};

/// Changes each scale of a weight as it is read.
struct ScaleEdit {
  int id = 0;  ///< edits of one weight with the same id are the same; 0 for none
  std::function<float(float scale, Index matrix)> changed;

  ScaleGrid operator()(ScaleGrid grid, Index matrix) const;
};

/// A grid can be mixed up with its transpose in either direction.
enum class ScaleOrder { row_major, indexed_by_column, listed_by_column };

struct Recipe;

/// GELU's tanh form is x · sigmoid(slope · x · (1 + cubic · x²)), within 5e-4 of the erf form.
constexpr float tanh_gelu_slope = 1.5957691F;
constexpr float tanh_gelu_cubic = 0.044715F;

struct RouterScoring {
  Weight bias;
  bool softmax = false;
  Format bias_format = f32;
};

/// Each has the name of the model's op that it stands for. Norm and Attention stand for several.
namespace ops {

using step5::Embed;

/// Normalises each head, or the whole row, and then rotates it if there are frequencies.
struct Norm {
  Weight weight;
  double eps = 0;
  Weight bias;
  double weight_offset = 1;
  bool subtracts_mean = false;
  bool divides_by_deviation = false;  ///< and not by the RMS
  bool enabled = true;
  Format input = f32;
  Format weights = f32;  ///< what the weight and the bias are rounded to before use
  Format scale = f32;    ///< of weight + offset

  Rope rope;
  std::vector<float> frequencies;
  bool adjacent_pairs = false;
  Format before_rope = bf16;
  Format table = bf16;
  Format rope_products = f32;
  bool iterates_angles = false;  ///< each is the one before it times a constant
  /// A prediction stage may add any constant to its positions. A trace shows it in q_rope or
  /// k_rope.
  Index position_offset = 0;
  bool hides_offset = false;

  /// What a port's angle of pair j may be off by, in units of fp32_error.
  double angle_error(Index j) const;
};

struct Linear {
  Weight weight;
  std::optional<double> scale;  ///< applied after rounding to BF16
  Format weights = f32;         ///< what they are rounded to before use
  Coding input;
  AllReduce reduce;
  Nvfp4Reading reading;
  ScaleEdit scale_edit;
  Weight bias;
  Format before_bias = f32;

  ScaleGrid scales(Format scaled) const {
    return scale_edit(reading.scales_of(weight, 0, scaled), 0);
  }
};

struct ExpertLinear {
  ExpertStack stack;
  bool quantizes_input = true;  ///< FP8 stacks only
  ScaleOrder scale_order = ScaleOrder::row_major;
  int scale_power = 1;  ///< 0 leaves the FP8 scales out, and −1 divides by them
  Format dequantized = f32;
  std::optional<Coding> input;  ///< in place of what the stack's format calls for
  AllReduce reduce;
  Nvfp4Reading reading;
  ScaleEdit scale_edit;

  bool has_fp8_inputs(const Recipe& recipe) const;
  Coding input_coding(const Recipe& recipe) const;
  ScaleGrid scales_of(Index expert) const;
};

struct Summarize {
  Index region = 0;
  bool plain_mean = false;
  Format before_e4m3 = bf16;
};

struct RegionScores {
  IndexerConfig indexer;
  Index regions = 0;  ///< in the whole sequence, which fixes the row's width
  Format query = e4m3;
  bool relu = true;
  bool sums_all_heads = false;
};

/// The result is [group, region] with 1 for a member, so that membership can be uncertain.
struct SelectRegions {
  IndexerConfig indexer;
  Index regions = 0;
  bool ties_to_higher = false;
  bool by_magnitude = false;
  bool has_free_ties = false;
};

struct Attention {
  Heads heads;
  std::optional<Index> window;
  std::optional<Index> region;  ///< set when only the chosen regions are visible
  bool groups_interleaved = false;
  Weight head_scales;            ///< in place of head_dim^−½
  Coding queries, keys, values;  ///< each head is coded on its own
  Format scores = f32;           ///< of query · key, before and after its scale
  /// The narrowest that the softmax's weights may be rounded to, and the sum over the keys be kept
  /// in.
  Format weights = bf16;
  Format accumulator = f32;
  Index patches = 0;  ///< of a tile, all of which every query sees; 0 for causal attention

  Index group_of(Index head) const {
    return groups_interleaved ? head % heads.groups : head / heads.per_group();
  }
  std::vector<float> scales() const;  ///< one for each head
  Index earliest(Index position) const {
    return window ? Reach::window(*window).earliest(position) : 0;
  }
  Index latest(Index position) const { return patches > 0 ? patches - 1 : position; }
};

struct HeadGate {
  bool enabled = true;
};

struct Add {
  double second_scale = 1;
  AllReduce reduce;
};

struct SwiGlu {
  double limit = 0;
  bool clamps_before_silu = false;
  bool swapped = false;
  Format silu = f32;
};

struct TopExperts {
  RouterScoring scoring;
  Index slots = 0;
  bool uses_bias = true;
};

struct RouterWeights {
  RouterScoring scoring;
  double scale = 1;
  bool keeps_bias = false;
  bool normalizes = true;
};

struct RoutedSum {
  AllReduce reduce;
  std::optional<double> late_scale;  ///< left out of the weights, and applied to the rounded sum
};

struct AddPositions {
  enum class Resampling { by_centres, by_corners, none };

  Weight table;
  Index table_grid = 0;
  Index grid = 0;
  Resampling resampling = Resampling::by_centres;
  STEP5_LATER_OP
};

struct GridRope {
  Index grid = 0;
  std::vector<float> frequencies;  ///< of one axis
  Format angles = bf16;
  Format table = bf16;
  Format products = bf16;
  bool swaps_axes = false;
  bool adjacent_pairs = true;
  float coordinate_scale = 1;

  Index pairs() const { return 2 * std::ssize(frequencies); }
  /// Before it is rounded.
  float angle(Index patch, Index pair) const;
  /// What a port's may be off by, relative to it.
  double angle_error(Index pair) const;
  STEP5_LATER_OP
};

struct QuickGelu {
  enum class Curve { quick, erf, tanh };

  Curve curve = Curve::quick;
  Format steps = bf16;  ///< of the sigmoid's argument and result
  STEP5_LATER_OP
};

}  // namespace ops

using AnyOp = PlainOpsAnd<ops::Norm, ops::Linear, ops::ExpertLinear, ops::Summarize,
                          ops::RegionScores, ops::SelectRegions, ops::Attention, ops::HeadGate,
                          ops::Add, ops::SwiGlu, ops::TopExperts, ops::RouterWeights,
                          ops::RoutedSum, ops::AddPositions, ops::GridRope, ops::QuickGelu>;

/// Rewires and scales the elements of one of an op's inputs, or of its result. Not for a choice.
struct RowEdit {
  struct Source {
    Index column;
    float factor = 1;
  };

  std::optional<Index> input;  ///< empty for the result
  std::function<Source(Index position, Index column)> source_of;
};

/// An op, and the formats that it works in.
struct Recipe {
  AnyOp op;
  Format output = f32;
  Format in_place_of_bf16 = bf16;
  Format in_place_of_e4m3 = e4m3;
  /// How a cache keeps the result, in heads of `cached_width`. A trace may hold either form.
  Coding cached;
  Index cached_width = 0;
  std::vector<RowEdit> row_edits;
  std::optional<TapId> reads;  ///< in place of its first input

  /// The format really used where the specification says `specified`.
  Format actual(Format specified) const {
    if (specified == bf16) return in_place_of_bf16;
    return specified == e4m3 ? in_place_of_e4m3 : specified;
  }
  Format actual_output() const { return actual(output); }
  bool is_choice() const {
    return std::holds_alternative<ops::SelectRegions>(op) ||
           std::holds_alternative<ops::TopExperts>(op);
  }
};

/// The rows of that input, or of the result, after the recipe's edits. Empty if it has none there.
template <class Element>
std::optional<Table<Element>> edited(const Recipe& recipe, std::optional<Index> input,
                                     const Table<Element>& rows) {
  std::optional<Table<Element>> result;
  for (const RowEdit& edit : recipe.row_edits) {
    if (edit.input != input) continue;
    const Table<Element> before = result.value_or(rows);
    result = before;
    for (Index row = 0; row < rows.size(); ++row) {
      for (Index i = 0; i < rows.width(); ++i) {
        const auto [column, factor] = edit.source_of(rows.position(row), i);
        (*result)[row][i] = factor == 1 ? before[row][column] : before[row][column] * factor;
      }
    }
  }
  return result;
}

/// The coding of the inputs to one matrix of a weight, with any stored scale read into it.
Coding with_stored_scale(Coding coding, const Weight& weight, Index matrix);

/// The specification's recipe for an op that makes `tap` in a sequence of `tokens`.
Recipe recipe_of(const Op& op, Tap tap, Index tokens);

/// The rows of input number `input` that go into the result's rows at `positions`.
Positions rows_needed(const Recipe& recipe, Index input, const Positions& positions);

}  // namespace step5::oracle
