#include "conformance/noise/roughness.hpp"

#include "conformance/faults/edits.hpp"
#include "conformance/noise/limits.hpp"

namespace step5::noise {
namespace {

using oracle::Coding;
using oracle::square;

constexpr Index fitted_rows = 8;
/// The first rows look back on the least, so one quantiser makes the most of their error.
constexpr Index first_few_rows = 3;
/// A static scale counts only up to a power of two. The nearest of so many in an octave rounds 19
/// values in 20 the same way.
constexpr int scales_in_an_octave = 128;

/// Other precisions reach nearly every row, so an error in some rows alone gets none.
float fitted_roughness(const Gap& gap, const Edits& given, const Positions& rows,
                       const Assessment& failure) {
  std::vector<double> ratios;
  for (const RowMeasure& row : failure.rows) ratios.push_back(row.ratio());
  const double usual = quantile(ratios, 0.25);
  if (usual <= 1 || gap.rerunner.graph()[gap.target].recipe.is_choice()) return 0;

  Study study(gap, {given, true, limits::least_roughness}, 2);
  std::vector<double> growths;
  for (const RowMeasure& row : study.measure(sample(rows, fitted_rows))) {
    growths.push_back(row.noise / failure.at(row.position).noise);
  }
  const double added = std::max(square(quantile(growths, 0.5)) - 1, 0.01);
  const double wanted = square(limits::size(INT32_MAX) * usual) - 1;
  return static_cast<float>(limits::least_roughness * std::sqrt(wanted / added));
}

/// The first token attends to itself alone, so only an error in the scores leaves it out. One with
/// huge activations is like no other row, and tells nothing.
bool spares_first_row(const Assessment& failure) {
  std::vector<double> ratios;
  std::vector<double> sizes;
  for (const RowMeasure& row : failure.rows) {
    ratios.push_back(row.ratio());
    sizes.push_back(row.tally.squared_expected);
  }
  return failure.rows.front().position == 0 && sizes.front() < 9 * quantile(sizes, 0.5) &&
         3 * ratios.front() < quantile(ratios, 0.5);
}

/// One at a time, since the second quantiser on a path sees other inputs than the port's did. None
/// is of keys or queries: errors in a row's few scores correlate with one another by chance.
std::vector<Variant> single_quantisers() {
  using namespace fault_edits;
  const std::vector<Coding> eight_bits{fp8_blocks,        {e4m3, whole_row}, {e4m3},     {e5m2},
                                       {int8, whole_row}, q5_0_blocks,       q5_1_blocks};
  std::vector<Coding> of_caches = four_bit_codings();
  of_caches.insert(of_caches.end(), eight_bits.begin(), eight_bits.end());
  for (const Coding& coding : {q4_0_blocks, q4_1_blocks, q5_0_blocks, q5_1_blocks})
    of_caches.push_back(coding.rotated(ggml_hadamard));
  std::vector<Variant> variants;
  variants.reserve(of_caches.size());
  for (const Coding& coding : of_caches) variants.push_back({{attn_heads}, cache_in({}, coding)});
  for (const Taps& taps :
       {Taps{v_proj}, Taps{attn_out}, Taps{mlp_gate, mlp_up, expert_gate, expert_up},
        Taps{mlp_out, expert_out}, Taps{logits}}) {
    for (const Coding& coding : {fp8_blocks,
                                 {e4m3, whole_row},
                                 {e4m3},
                                 {int8, whole_row},
                                 {},
                                 nvfp4_blocks,
                                 {e2m1, 16, e4m3, true},
                                 mxfp4_blocks})
      variants.push_back({taps, inputs_in(coding)});
  }
  return variants;
}

/// FP8 under a calibrated scale, in the values or in what they are made from.
std::vector<Variant> static_quantisers() {
  using namespace fault_edits;
  std::vector<Variant> variants;
  for (int i = 1; i < scales_in_an_octave; ++i) {
    const Coding coding{.codes = e4m3,
                        .global_scale = std::exp2(static_cast<float>(i) / scales_in_an_octave)};
    variants.push_back({{attn_heads}, cache_in({}, coding)});
    variants.push_back({{v_proj}, inputs_in(coding)});
  }
  return variants;
}

/// Whether the whole effect of any of them is in the port's error, and is a fair part of it. That
/// error is taken from a rerun without roundings: the base's are in every effect too.
bool is_any_present(Study& study, const std::vector<Variant>& variants, const Positions& rows) {
  const Gap& gap = study.gap();
  Rerun& base = study.family().base();
  Rerun smooth{Role::smooth, {.is_smooth = true}, gap.first, base.edits};
  gap.ancestry.hand_down(smooth);
  gap.rerunner.run(gap.target, {{&smooth, rows}},
                   std::bind_front(&Choices::choose, &study.choices()));
  std::vector<Rerun> children;
  children.reserve(variants.size());
  for (const Variant& variant : variants) {
    if (gap.is_touched_by({{&variant}})) children.push_back(base.child({{&variant}}));
  }
  const std::vector<double> errors = study.distances(base, rows);
  const std::vector<double> roundings = study.distances(smooth, base, rows);
  const auto width = static_cast<double>(gap.rerunner.graph()[gap.target].row.width());
  bool is_present = false;
  study.run_children(children, std::vector(children.size(), rows), [&](Index, Rerun& child) {
    const std::vector<double> effects = study.distances(child, base, rows);
    const std::vector<double> from_port = study.distances(child, rows);
    const std::vector<double> from_smooth = study.distances(child, smooth, rows);
    double along = 0;  // (port − smooth) · (child − base), in units of each row's error
    double squares = 0;
    double count = 0;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (effects[i] == 0 || errors[i] == 0) continue;
      along += (square(errors[i]) + square(from_smooth[i]) - square(from_port[i]) -
                square(roundings[i])) /
               (2 * square(errors[i]));
      squares += square(effects[i] / errors[i]);
      count += 1;
    }
    is_present |= along > squares / 2 && along < 2 * squares &&
                  along > limits::quantiser_correlation(width) * std::sqrt(squares * count);
  });
  return is_present;
}

/// The row in which the values' noise would be the largest share of the error. A first token that
/// is an attention sink has hardly any values.
Index row_of_loudest_values(Study& study) {
  const Variant coded{{Tap::attn_heads}, fault_edits::cache_in({}, {oracle::e4m3})};
  Rerun& base = study.family().base();
  std::vector<Rerun> child{base.child({{&coded}})};
  const Positions& rows = study.rows();
  Index loudest = 0;
  study.run_children(child, {rows}, [&](Index, Rerun& rerun) {
    const std::vector<double> effects = study.distances(rerun, base, rows);
    loudest = std::ranges::max(position_range(0, std::ssize(rows)), {},
                               [&](Index i) { return effects[i] / study.measures()[i].error; });
  });
  return rows[loudest];
}

}  // namespace

float earned_roughness(const Gap& gap, const Edits& given, const Positions& rows,
                       const Assessment& failure) {
  const float wanted = fitted_roughness(gap, given, rows, failure);
  if (spares_first_row(failure)) return std::min(wanted, limits::roughness_of_scores);
  if (wanted <= limits::roughness_of_roundings) return wanted;
  if (wanted > 2 * limits::most_roughness) return limits::roughness_of_roundings;
  const float granted = std::min(wanted, limits::most_roughness);
  const Positions first(rows.begin(), rows.begin() + std::min(std::ssize(rows), first_few_rows));
  Study study(gap, {given, true, granted}, 2);
  study.measure(first);
  const bool is_earned = is_any_present(study, single_quantisers(), first) ||
                         is_any_present(study, static_quantisers(), {row_of_loudest_values(study)});
  return is_earned ? granted : limits::roughness_of_roundings;
}

}  // namespace step5::noise
