#include "conformance/diagnosis/scaled_part.hpp"

#include <fmt/core.h>

#include <set>

#include "conformance/report/pattern.hpp"

namespace step5 {
namespace {

/// Ranges of columns begin and end at multiples of this.
constexpr Index column_unit = 8;
/// A narrower part is preferred to a simpler one only if it explains this many times as much.
constexpr double clearly_more = 1.02;
/// The search for a range of inputs takes some 30 matmuls, so it starts only on such a hint.
constexpr double hint_of_inputs = 3;
/// And it keeps to the rows that have about so many elements.
constexpr Index searched_elements = 1 << 14;
constexpr Index narrow_width = 128;

using Range = std::pair<Index, Index>;

class PartSearch {
 public:
  explicit PartSearch(const Errors& errors)
      : errors_(errors), op_(errors.op()), experts_(op_.experts(errors.rows())) {}

  std::optional<ScaledPart> run() {
    const oracle::Recipe recipe = op_.recipe();
    consider({std::string(part_name(op_.tap()))}, errors_.expected());
    if (std::holds_alternative<oracle::ops::RoutedSum>(recipe.op)) {
      try_routed_terms();
    } else if (experts_) {
      try_experts([&](Index row, Index slot, std::span<double> direction) {
        const Index width = errors_.width() / experts_->width();
        std::ranges::copy(part(errors_.expected()[row], slot, width),
                          direction.begin() + slot * width);
      });
    } else {
      try_heads();
    }
    if (std::holds_alternative<oracle::ops::Add>(recipe.op)) try_addends();
    try_columns();
    if (best_ && errors_.is_accounted_for(best_->lean.explained)) return best_;
    if (const auto* op = std::get_if<oracle::ops::Linear>(&recipe.op))
      try_inputs(op->weight.spec.columns());
    if (const auto* op = std::get_if<oracle::ops::ExpertLinear>(&recipe.op))
      try_inputs(op->stack.inputs());
    return best_;
  }

 private:
  void consider(ScaledPart part, const Exact& direction) {
    part.lean = errors_.lean_along(direction);
    const double to_beat = best_ ? clearly_more * best_->lean.explained : 0;
    if (part.lean.is_certain() && part.lean.explained > to_beat) best_ = std::move(part);
  }

  template <class IsInside>
  Exact expected_where(IsInside is_inside) const {
    Exact direction = errors_.expected();
    for (Index row = 0; row < direction.size(); ++row) {
      for (Index i = 0; i < direction.width(); ++i) {
        if (!is_inside(i)) direction[row][i] = 0;
      }
    }
    return direction;
  }

  /// Σ y·e and Σ y·y for each of the groups into which `group_of` sorts the columns, added up from
  /// the first. The range of groups that explains the most follows from those.
  template <class GroupOf>
  Range best_range(Index groups, Index longest, GroupOf group_of) const {
    std::vector<double> signal(groups + 1);
    std::vector<double> power(groups + 1);
    for (Index row = 0; row < errors_.error().size(); ++row) {
      for (Index i = 0; i < errors_.width(); ++i) {
        signal[group_of(i) + 1] += errors_.expected()[row][i] * errors_.error()[row][i];
        power[group_of(i) + 1] += oracle::square(errors_.expected()[row][i]);
      }
    }
    std::partial_sum(signal.begin(), signal.end(), signal.begin());
    std::partial_sum(power.begin(), power.end(), power.begin());
    Range best;
    double most = 0;
    for (Index first = 0; first < groups; ++first) {
      for (Index end = first + 1; end <= std::min(groups, first + longest); ++end) {
        const double own = power[end] - power[first];
        const double explained = own > 0 ? oracle::square(signal[end] - signal[first]) / own : 0;
        if (explained <= most) continue;
        most = explained;
        best = {first, end};
      }
    }
    return best;
  }

  void try_heads() {
    const Index width = errors_.part_width();
    if (width == errors_.width()) return;
    const Index head =
        best_range(errors_.width() / width, 1, [&](Index i) { return i / width; }).first;
    consider({"head", head}, expected_where([&](Index i) { return i / width == head; }));
  }

  void try_columns() {
    constexpr Index most_units = 2048;
    const Index width = errors_.part_width();
    const Index unit = column_unit * ceil_div(width, column_unit * most_units);
    const Index units = ceil_div(width, unit);
    const Range range = best_range(units, units, [&](Index i) { return i % width / unit; });
    const Index first = range.first * unit;
    const Index end = std::min(range.second * unit, width);
    consider({fmt::format("block of columns {}-{}", first, end - 1)},
             expected_where([&](Index i) { return i % width >= first && i % width < end; }));
  }

  void try_addends() {
    const std::vector<oracle::Estimates> inputs = op_.inputs(errors_.rows());
    const Tap tap = op_.tap();
    for (Index input = 0; input < 2; ++input) {
      Exact direction(errors_.rows(), errors_.width());
      for (Index row = 0; row < direction.size(); ++row) {
        std::ranges::transform(inputs[input].at(direction.position(row)), direction[row].begin(),
                               [&](oracle::Uncertain x) { return x.value / errors_.size_of(row); });
      }
      const std::string_view name = tap == Tap::ffn_out
                                        ? part_name(input == 0 ? Tap::routed_out : Tap::shared_out)
                                    : input == 0                         ? "residual"
                                    : role_of(tap) == Tap::attn_residual ? part_name(Tap::attn_out)
                                                                         : "feed-forward output";
      consider({std::string(name)}, direction);
    }
  }

  using SlotWriter = std::function<void(Index row, Index slot, std::span<double> direction)>;

  void try_experts(const SlotWriter& write) {
    const std::set<float> experts(experts_->values().begin(), experts_->values().end());
    for (const float expert : experts) {
      Exact direction(errors_.rows(), errors_.width());
      for (Index row = 0; row < direction.size(); ++row) {
        const auto slots = (*experts_)[row];
        const auto slot = std::ranges::find(slots, expert);
        if (slot != slots.end()) write(row, slot - slots.begin(), direction[row]);
      }
      consider({"expert", static_cast<Index>(expert)}, direction);
    }
  }

  void try_routed_terms() {
    const std::vector<oracle::Estimates> inputs = op_.inputs(errors_.rows());
    const SlotWriter write = [&](Index row, Index slot, std::span<double> direction) {
      const Index position = errors_.rows()[row];
      const double weight = inputs[1].at(position)[slot].value / errors_.size_of(row);
      std::ranges::transform(part(inputs[0].at(position), slot, errors_.width()), direction.begin(),
                             [&](oracle::Uncertain x) { return x.value * weight; });
    };
    for (Index slot = 0; slot < inputs[1].width(); ++slot) {
      Exact direction(errors_.rows(), errors_.width());
      for (Index row = 0; row < direction.size(); ++row) write(row, slot, direction[row]);
      consider({"slot", slot}, direction);
    }
    if (experts_) try_experts(write);
  }

  /// What those inputs of the matmul add to its result.
  Exact share_of_inputs(const Errors& errors, Range range, Index depth) const {
    const auto source_of = [=](Index /*position*/, Index column) {
      const bool is_inside = column % depth >= range.first && column % depth < range.second;
      return oracle::RowEdit::Source{column, is_inside ? 2.0F : 1.0F};
    };
    return errors.effect_of({{op_.tap()}, [=](oracle::Recipe& recipe, const Site& /*site*/) {
                               recipe.row_edits.push_back({0, source_of});
                               return true;
                             }});
  }

  /// Halves the range while that explains more, and then moves its ends in ever smaller steps.
  void try_inputs(Index depth) {
    const Index count = std::max<Index>(searched_elements / errors_.width(), 2);
    const Errors few(op_, sample(errors_.rows(), count));
    Range best{0, depth};
    Lean lean = few.lean_along(few.expected());
    const auto move_to_best_of = [&](const std::vector<Range>& ranges) {
      const Range before = best;
      for (const Range& range : ranges) {
        if (range.first < 0 || range.second > depth || range.first >= range.second) continue;
        const Lean other = few.lean_along(share_of_inputs(few, range, depth));
        if (other.explained <= lean.explained) continue;
        lean = other;
        best = range;
      }
      return best != before;
    };
    // Few outputs tell a half from noise too poorly to begin with halves.
    for (Index pieces = errors_.width() < narrow_width ? 16 : 2;; pieces = 2) {
      const Index length = column_unit * ceil_div(best.second - best.first, pieces * column_unit);
      std::vector<Range> ranges;
      for (Index first = best.first; first < best.second; first += length)
        ranges.emplace_back(first, std::min(first + length, best.second));
      if (!move_to_best_of(ranges) || lean.deviations() < hint_of_inputs) break;
    }
    if (lean.deviations() < hint_of_inputs) return;
    const auto length = static_cast<std::size_t>(best.second - best.first);
    for (auto step = static_cast<Index>(std::bit_floor(length)); step >= column_unit; step /= 2) {
      move_to_best_of({{best.first - step, best.second}, {best.first + step, best.second}});
      move_to_best_of({{best.first, best.second - step}, {best.first, best.second + step}});
    }
    consider({.name = fmt::format("block of inputs {}-{}", best.first, best.second - 1),
              .is_of_inputs = true},
             share_of_inputs(errors_, best, depth));
  }

  const Errors& errors_;
  const KnownOp& op_;
  std::optional<Rows> experts_;
  std::optional<ScaledPart> best_;
};

}  // namespace

std::optional<ScaledPart> scaled_part(const Errors& errors) { return PartSearch(errors).run(); }

}  // namespace step5
