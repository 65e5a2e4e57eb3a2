#include "conformance/oracle/oracle.hpp"

#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/model/host_engine.hpp"

namespace step5::oracle {

namespace {

struct Apply {
  const Arithmetic& arithmetic;

  template <class Known, class... Tables>
  auto operator()(const Known& op, const Tables&... x) const
      -> decltype(oracle::apply(op, arithmetic, x...)) {
    return oracle::apply(op, arithmetic, x...);
  }
};

}  // namespace

Uncertain Arithmetic::round(Uncertain x, Format format) const {
  const Format actual = recipe.actual(format);
  if (actual == f32) return narrowed(x);  // the operators already allow for FP32
  if (tolerance == Tolerance::conformant) return rounded(x, actual);
  x.value = std::clamp(x.value, -actual.saturation, actual.saturation);
  return narrowed(x).off_by(actual.step(x.value) / 2);
}

Uncertain Arithmetic::narrowed(Uncertain x) const {
  return tolerance == Tolerance::conformant ? x : x.off_by(bf16.step(x.value) / 2);
}

Uncertain Arithmetic::times(Uncertain x, Uncertain y, Format format) const {
  if (recipe.actual(format) == f32) return x * y;
  // The product of two narrow numbers is exact in FP32, so even a tie has one answer.
  return round(x.reach + y.reach == 0 ? x.value * y.value : x * y, format);
}

void Arithmetic::quantized(std::span<Uncertain> x) const {
  if (tolerance == Tolerance::conformant) return;
  constexpr Format scaled_e4m3{e4m3.digits, f32.min_exponent};
  double largest = 0;
  for (const Uncertain& value : x) largest = std::max(largest, std::abs(value.value));
  const double int8_step = largest / 127;
  for (Uncertain& value : x) {
    const double half_step = std::max(scaled_e4m3.step(value.value), int8_step) / 2;
    // Under another scale the value may lie where the steps are widest.
    const double widest = std::ldexp(std::abs(value.value), -e4m3.digits);
    value = value.off_by(half_step);
    value.reach += std::max(widest - half_step, 0.0);
  }
}

Estimates evaluate(const Arithmetic& a, const Operands& given) {
  Operands operands = given;
  std::vector<std::optional<Estimates>> changed(given.size());
  for (Index i = 0; i < std::ssize(given); ++i) {
    if ((changed[i] = edited(a.recipe, i, *given[i]))) operands[i] = &*changed[i];
  }
  const auto compute = [&]<class Known>(const Known& op) -> Estimates {
    if constexpr (std::is_same_v<Known, ops::Attention>) {
      return attend(op, a, *operands[0], *operands[1], *operands[2],
                    op.region ? operands.at(3) : nullptr);
    } else if constexpr (std::is_same_v<Known, ops::SelectRegions> ||
                         std::is_same_v<Known, ops::TopExperts>) {
      throw std::logic_error("a choice is made, not evaluated");
    } else {
      return spread(Apply{a}, op, operands);
    }
  };
  Estimates result = std::visit(compute, a.recipe.op);
  return edited(a.recipe, {}, result).value_or(std::move(result));
}

void round_output(const Arithmetic& a, Estimates& result) {
  parallel_for(result.size(), [&](Index row) {
    for (Uncertain& x : result[row]) x = a.round(x, a.recipe.output);
  });
}

Estimates for_each_row(const Positions& positions, Index width,
                       const std::function<void(Index, std::span<Uncertain>)>& fill) {
  Estimates result(positions, width);
  parallel_for(result.size(), [&](Index row) { fill(row, result[row]); });
  return result;
}

}  // namespace step5::oracle
