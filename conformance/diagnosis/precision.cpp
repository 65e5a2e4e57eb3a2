#include "conformance/diagnosis/precision.hpp"

#include <fmt/core.h>

#include "conformance/diagnosis/attention_terms.hpp"
#include "conformance/diagnosis/scaled_part.hpp"
#include "conformance/noise/limits.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

using oracle::square;
using oracle::Tolerance;

/// Structure is looked for in a spread of the rows, the first few, and the few that are worst.
constexpr Index spread_rows = 48;
constexpr Index few_rows = 4;

/// No smaller relative error stands out. Engines choose their kernels by batch size, so some rows
/// alone may have BF16 sums or 8-bit integer inputs, which give less than this.
constexpr double least_outstanding = 0.01;
/// In variance, over the third that is quietest. Where one huge input's rounding is all of a row's
/// error, that error is uniform, and the largest is then 9 times that.
constexpr double outstanding = 16;
constexpr Index least_elements = 32;
constexpr Index column_run = 8;

/// A direction must hold this share of the squared error. Noise in the scores flattens a softmax a
/// little, and rows share their keys, so less can be certain and still be noise.
constexpr double least_directed = 0.1;
/// One huge input may be rounded the same way in every row, by up to half a step of E4M3.
constexpr double input_rounding = 0x1p-4;

/// Relative noise: of E4M3, which the tolerance allows in attention's operands, and of the coarsest
/// 4-bit cache, one scale for a head of 192 with its largest value at 3.5 deviations.
constexpr double e4m3_noise = 0.0265;
constexpr double four_bit_noise = 0.15;
/// The tolerance is an upper estimate, but first-order. A row has few independent errors.
constexpr double four_bit_slack = 1.25;
constexpr double four_bit_row_slack = 2.5;

/// A tap has few turned choices to tell by. A fair coin is this far off 6 times in 100,000.
constexpr double choice_deviations = 4;

/// Sums over some rows, heads, experts or columns.
struct Group {
  double error = 0;
  double room = 0;
  double size = 0;
  double count = 0;
  double strict_room = 0;

  Group& operator+=(const Group& other) {
    return *this = {error + other.error, room + other.room, size + other.size, count + other.count,
                    strict_room + other.strict_room};
  }
  double level() const { return error / room; }

  /// A precision's error follows the tolerance, or the values, or is the same everywhere.
  bool stands_out_from(const Group& usual) const {
    const auto is_beyond = [&](double Group::*unit) {
      return error * usual.*unit > outstanding * usual.error * this->*unit;
    };
    return error > square(least_outstanding) * size + 4 * strict_room && is_beyond(&Group::room) &&
           is_beyond(&Group::size) && is_beyond(&Group::count);
  }
};

using Groups = std::map<Index, Group>;

template <class GroupOf>
Groups groups_of(const Errors& errors, GroupOf group_of) {
  Groups groups;
  for (Index row = 0; row < errors.error().size(); ++row) {
    for (Index first = 0, end = 0; first < errors.width(); first = end) {
      Group run;
      const Index id = group_of(row, first);
      for (; end < errors.width() && group_of(row, end) == id; ++end) {
        const double room = errors.room()[row][end];
        if (room > 0)
          run += {square(errors.error()[row][end]), room, square(errors.expected()[row][end]), 1,
                  errors.strict_room()[row][end]};
      }
      groups[id] += run;
    }
  }
  std::erase_if(groups, [](const auto& entry) { return entry.second.count < least_elements; });
  return groups;
}

Positions standing_out(const Groups& groups) {
  std::vector<Group> sorted;
  for (const auto& [id, group] : groups) sorted.push_back(group);
  std::ranges::sort(sorted, {}, &Group::level);
  Positions ids;
  for (const auto& [id, group] : groups) {
    if (group.stands_out_from(sorted[(sorted.size() - 1) / 3])) ids.push_back(id);
  }
  return ids;
}

/// Also finds an error that spares only the first few rows, or the last.
Positions rows_standing_out(const Groups& rows) {
  Positions loud = standing_out(rows);
  if (!loud.empty() || std::ssize(rows) < 2 * few_rows) return loud;
  for (const bool from_start : {true, false}) {
    Group end;
    Group rest;
    Index place = from_start ? 0 : few_rows - std::ssize(rows);
    for (const auto& [position, row] : rows) {
      (place >= 0 && place < few_rows ? end : rest) += row;
      ++place;
    }
    if (!rest.stands_out_from(end)) continue;
    for (const auto& [position, row] : rows) {
      if (row.stands_out_from(end)) loud.push_back(position);
    }
    return loud;
  }
  return {};
}

/// Roundings turn a close choice either way, whichever expert has the higher bias.
bool leans_with_bias(const KnownOp& op, const Judgement& failure) {
  const oracle::Recipe recipe = op.recipe();
  const auto* routing = std::get_if<oracle::ops::TopExperts>(&recipe.op);
  if (routing == nullptr) return false;
  const std::vector<float> bias = routing->scoring.bias.floats();
  double lead = 0;
  double count = 0;
  for (const Index position : failure.failing) {
    const RowScore& row = failure.rows.at(position);
    if (row.outside.empty()) continue;
    const float taken = bias.at(static_cast<Index>(row.worst.found));
    const float left_out = bias.at(static_cast<Index>(row.worst.expected));
    lead += taken > left_out ? 1 : taken < left_out ? -1 : 0;
    count += 1;
  }
  return std::abs(lead) > choice_deviations * std::sqrt(count);
}

class StructureSearch {
 public:
  StructureSearch(const KnownOp& op, const Judgement& failure, const Variant* supposed)
      : op_(op),
        failure_(failure),
        supposed_(supposed),
        witnesses_(op.witnesses_among(failure.failing)),
        errors_(op, examined_rows(), supposed) {
    if (role_of(op.tap()) == Tap::attn_heads) terms_.emplace(errors_);
  }

  /// The rows that are too far off even for a 4-bit cache, given those that are for an 8-bit one.
  /// The scores may be as noisy as the values are seen to be, and no more.
  Positions beyond_four_bits(const Judgement& loose) const {
    const double noise = terms_ ? terms_->value_noise() : 0;
    if (noise < e4m3_noise || noise > four_bit_noise) return loose.failing;
    const auto is_beyond = [&](const Tally& tally, double slack) {
      return tally.squared_deviations > square(slack * noise / e4m3_noise) * tally.elements;
    };
    Positions rows = loose.failing;
    std::erase_if(rows, [&](Index position) {
      return !is_beyond(loose.rows.at(position).tally, four_bit_row_slack);
    });
    return rows.empty() && is_beyond(loose.total(), four_bit_slack) ? loose.failing : rows;
  }

  Positions loud_rows() const {
    const Index pooled = ceil_div(least_elements, errors_.width());
    return rows_standing_out(groups_of(errors_, [&](Index row, Index /*column*/) {
      return errors_.rows()[row / pooled * pooled];
    }));
  }

  std::string place() const {
    const Index width = errors_.part_width();
    const Positions columns = standing_out(
        groups_of(errors_, [&](Index /*row*/, Index i) { return i % width / column_run; }));
    if (!columns.empty()) return "in some columns";
    const std::optional<Rows> experts = op_.experts(errors_.rows());
    const bool has_slots = experts && op_.tap() != Tap::routed_out;
    const Positions parts = standing_out(groups_of(errors_, [&](Index row, Index i) {
      return has_slots ? static_cast<Index>((*experts)[row][i * experts->width() / errors_.width()])
                       : i / width;
    }));
    if (parts.empty()) return "";
    return fmt::format("in {} {}", has_slots ? "expert" : "head", ranges_text(parts));
  }

  std::string direction() const {
    if (const std::optional<ScaledPart> part = scaled_part(errors_); part && counts(*part))
      return "the error has a direction: " + measurement_text(part->measurement());
    Exact ones(errors_.rows(), errors_.width());
    for (Index row = 0; row < ones.size(); ++row)
      std::ranges::fill(ones[row], 1 / errors_.size_of(row));
    if (counts(errors_.lean_along(ones))) return "the error has a direction: a constant is added";
    if (terms_ && counts(errors_.lean_along(terms_->effect_of_age())))
      return "the error has a direction: the scores change with the key's age";
    return "";
  }

  /// The wrong function that explains the most, among those with half to twice their effect there.
  std::optional<Objection> wrong_function() const {
    std::optional<Objection> best;
    double most = 0;
    for (const Fault& fault : catalogue()) {
      const Variant& form = fault.variants.front();
      if (fault.verdict != Verdict::wrong || &form == supposed_ ||
          op_.chance_of(form, witnesses_) != KnownOp::Chance::worth_trying)
        continue;
      const Lean lean = lean_toward(form);
      if (!lean.is_certain() || lean.multiple < 0.5 || lean.multiple > 2 || lean.explained <= most)
        continue;
      most = lean.explained;
      const bool is_whole = std::abs(lean.multiple - 1) < 0.1 + 3 * lean.standard_error;
      best = {fmt::format("the error holds {:.2f} ± {:.2f} of what {} would do", lean.multiple,
                          lean.standard_error, fault.id),
              {},
              is_whole ? &fault : nullptr};
    }
    return best;
  }

 private:
  Positions examined_rows() const {
    const Positions all = shared(witnesses_.all, failure_.positions());
    const Positions judged = failure_.positions();
    Positions worst =
        witnesses_.across_gap ? witnesses_.failing : op_.with_inputs(failure_.failing);
    std::ranges::stable_sort(worst, std::greater(), [&](Index position) {
      return failure_.rows.at(position).tally.relative_error();
    });
    worst.resize(std::min(std::ssize(worst), few_rows));
    std::ranges::sort(worst);
    const Positions first(judged.begin(), judged.begin() + std::min(std::ssize(judged), few_rows));
    return united(united(sample(all, spread_rows), worst), first);
  }

  Lean lean_toward(const Variant& form) const {
    try {
      return errors_.lean_along(errors_.effect_of(form));
    } catch (const MissingWeight&) {
      return {};  // the fault reads a weight that the model does not, and that was not given
    }
  }

  bool counts(const Lean& lean) const {
    return lean.is_certain() && lean.explained > least_directed * errors_.squared_error();
  }

  /// Cutting to BF16 in place of rounding scales a result too, and a quantiser shrinks it by about
  /// its squared error.
  bool counts(const ScaledPart& part) const {
    const double of_precision = part.is_of_inputs && !errors_.is_accounted_for(part.lean.explained)
                                    ? input_rounding
                                    : 2 * noise::limits::precision_factor +
                                          2 * square(errors_.relative_error(part.lean.explained));
    // Tokens that repeat are rounded alike, which can scale a small part by less than the noise.
    const double change = std::abs(part.lean.multiple);
    return change > of_precision + 3 * part.lean.standard_error &&
           (counts(part.lean) || change > errors_.relative_error(part.lean.explained));
  }

  const KnownOp& op_;
  const Judgement& failure_;
  const Variant* supposed_;
  KnownOp::Witnesses witnesses_;
  Errors errors_;
  std::optional<AttentionTerms> terms_;
};

}  // namespace

std::optional<Objection> objection_to_precision(const KnownOp& op, const Judgement& failure,
                                                const Variant* supposed) {
  if (failure.failing.empty()) return {};
  const bool magnifies =
      op.with_inputs(failure.failing) != failure.failing || role_of(op.tap()) == Tap::attn_heads;
  const bool has_flaw = std::ranges::any_of(failure.failing, [&](Index position) {
    const RowScore::Flaw flaw = failure.rows.at(position).flaw;
    return flaw == RowScore::Flaw::not_finite || flaw == RowScore::Flaw::invalid_choice;
  });
  if (has_flaw) return Objection{};
  if (leans_with_bias(op, failure))
    return Objection{
        "the error has a direction: the bias counts for more, or for less, than it should"};
  const Judgement loose = op.compare(failure.failing, supposed, Tolerance::approximate);
  const bool is_local = !looks_like_rounding(failure, magnifies);
  if (op.recipe().is_choice() || op.witnesses_among(failure.failing).failing.empty()) {
    return loose.failing.empty() && !is_local ? std::nullopt
                                              : std::optional<Objection>({"", loose.failing});
  }

  const StructureSearch search(op, failure, supposed);
  const Positions oversized = loose.failing.empty() ? Positions() : search.beyond_four_bits(loose);
  const Positions loud = shared(search.loud_rows(), failure.failing);
  Objection objection = search.wrong_function().value_or(Objection{});
  // Rows can also fail together, which says nothing of where the error lies.
  Positions alone = shared(oversized, failure.failing);
  std::erase_if(alone, [&](Index position) { return !loose.rows.at(position).fails(); });
  objection.rows = united(alone, loud);
  if (!objection.note.empty() || !oversized.empty() || is_local) return objection;
  if (!loud.empty()) {
    objection.note = "the error stands out at some positions";
  } else if (const std::string place = search.place(); !place.empty()) {
    objection.note = "the error stands out " + place;
  } else {
    objection.note = search.direction();
  }
  return objection.note.empty() ? std::nullopt : std::optional(objection);
}

}  // namespace step5
