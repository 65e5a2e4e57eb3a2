#include "conformance/faults/parameters.hpp"

#include <fmt/core.h>

#include "ref_cpu/scalar/rope.hpp"

namespace step5 {
namespace {

namespace ops = oracle::ops;
using oracle::Recipe;

/// Each round tries so many values between the best one's neighbours.
constexpr int fit_rounds = 4;
constexpr int values_in_a_round = 6;
/// A first try must leave at most this share of the squared error.
constexpr double promising = 0.95;
/// Values whose squared errors are within this factor cannot be told apart.
constexpr double indistinct = 1.1;

const ops::Norm& norm_of(const Recipe& recipe) { return std::get<ops::Norm>(recipe.op); }

void set_rope(Recipe& recipe, Rope rope) {
  auto& op = std::get<ops::Norm>(recipe.op);
  op.rope = {std::min(rope.span, op.weight.spec.columns() / 2 * 2), rope.theta};
  op.frequencies = RopeTable(op.rope).frequencies();
}

std::vector<Parameter> make_parameters() {
  using enum Tap;
  using Kind = Parameter::Kind;
  const std::vector factors{0.125, 0.25, 0.5, 0.7, 0.9, 0.97, 1.03, 1.1, 1.4, 2.0, 4.0, 8.0};
  const std::vector decades{1e-4, 1e-3, 0.01, 0.03, 0.1,   0.3, 0.7,
                            1.4,  3.0,  10.0, 30.0, 100.0, 1e3};
  const std::vector spans{8.0,  16.0, 24.0,  32.0,  48.0,  64.0,
                          80.0, 96.0, 128.0, 160.0, 192.0, 256.0};

  std::vector<Parameter> all{
      {"softmax scale",
       Kind::factor,
       {attn_heads, vision_attn_heads},
       [](const Recipe&) { return 1.0; },
       [](Recipe& recipe, double value) {
         recipe.row_edits.push_back(
             {0, [=](Index /*position*/, Index column) {
                return oracle::RowEdit::Source{column, static_cast<float>(value)};
              }});
       },
       factors},
      {"window",
       Kind::whole,
       {attn_heads},
       [](const Recipe& recipe) {
         return static_cast<double>(std::get<ops::Attention>(recipe.op).window.value_or(0));
       },
       [](Recipe& recipe, double value) {
         std::get<ops::Attention>(recipe.op).window = std::lround(value);
       },
       factors},
      {"SwiGLU limit",
       Kind::real,
       {mlp_act, expert_act, shared_act},
       [](const Recipe& recipe) { return std::get<ops::SwiGlu>(recipe.op).limit; },
       [](Recipe& recipe, double value) { std::get<ops::SwiGlu>(recipe.op).limit = value; },
       factors},
      {"routed scale",
       Kind::real,
       {router_weights},
       [](const Recipe& recipe) { return std::get<ops::RouterWeights>(recipe.op).scale; },
       [](Recipe& recipe, double value) { std::get<ops::RouterWeights>(recipe.op).scale = value; },
       factors},
      {"scale of RoPE's positions",
       Kind::factor,
       {q_rope, k_rope},
       [](const Recipe&) { return 1.0; },
       [](Recipe& recipe, double value) {
         for (float& frequency : std::get<ops::Norm>(recipe.op).frequencies)
           frequency *= static_cast<float>(value);
       },
       factors},
      {"eps",
       Kind::real,
       {attn_norm, q_rope, k_rope, index_q, index_k, ffn_norm, final_norm, embed_norm, hidden_norm,
        vision_pre_norm, vision_attn_norm, vision_ffn_norm},
       [](const Recipe& recipe) { return norm_of(recipe).eps; },
       [](Recipe& recipe, double value) { std::get<ops::Norm>(recipe.op).eps = value; },
       decades}};
  for (const bool in_indexer : {false, true}) {
    const std::vector<Tap> taps =
        in_indexer ? std::vector{index_q, index_k} : std::vector{q_rope, k_rope};
    all.push_back(
        {in_indexer ? "indexer's RoPE span" : "RoPE span", Kind::listed, taps,
         [](const Recipe& recipe) { return static_cast<double>(norm_of(recipe).rope.span); },
         [](Recipe& recipe, double value) {
           set_rope(recipe, {std::lround(value), norm_of(recipe).rope.theta});
         },
         spans});
    all.push_back({in_indexer ? "indexer's RoPE theta" : "RoPE theta", Kind::real, taps,
                   [](const Recipe& recipe) { return double{norm_of(recipe).rope.theta}; },
                   [](Recipe& recipe, double value) {
                     set_rope(recipe, {norm_of(recipe).rope.span, static_cast<float>(value)});
                   },
                   decades});
  }
  return all;
}

class ParameterSearch {
 public:
  ParameterSearch(const Parameter& parameter, const ErrorsUnder& errors_under)
      : parameter_(parameter), errors_under_(errors_under) {}

  std::optional<ParameterFit> run(double expected) {
    const bool is_listed = parameter_.kind == Parameter::Kind::listed;
    std::vector<double> values{expected};
    for (const double each : parameter_.tries) values.push_back(is_listed ? each : each * expected);
    measure(values);
    if (!(best()->second < promising * errors_.at(expected))) return {};
    for (int round = 0; round < fit_rounds && !is_listed; ++round) measure(around_best());

    // People choose round numbers.
    double found = best()->first;
    const double most = indistinct * best()->second;
    for (int digits = 3; digits > 0 && !is_whole(); --digits) {
      const double round = std::stod(fmt::format("{:.{}g}", found, digits));
      measure({round});
      if (errors_.at(round) <= most) found = round;
    }
    return ParameterFit{&parameter_, expected, found, uncertainty(found),
                        errors_.at(found) / errors_.at(expected)};
  }

 private:
  using Errors = std::map<double, double>;

  bool is_whole() const {
    return parameter_.kind == Parameter::Kind::whole || parameter_.kind == Parameter::Kind::listed;
  }
  Errors::const_iterator best() const {
    return std::ranges::min_element(errors_, {}, &Errors::value_type::second);
  }

  void measure(const std::vector<double>& wanted) {
    std::vector<double> values;
    std::vector<Variant> variants;
    for (double value : wanted) {
      if (is_whole()) value = std::max(std::round(value), 1.0);
      if (!errors_.try_emplace(value, HUGE_VAL).second) continue;
      values.push_back(value);
      variants.push_back(parameter_.at(value));
    }
    if (values.empty()) return;
    const std::vector<double> errors = errors_under_(variants);
    for (std::size_t i = 0; i < values.size(); ++i)
      errors_[values[i]] = std::isnan(errors[i]) ? HUGE_VAL : errors[i];
  }

  std::vector<double> around_best() const {
    const auto at = best();
    const double low = at == errors_.begin() ? at->first / 4 : std::prev(at)->first;
    const double high = std::next(at) == errors_.end() ? at->first * 4 : std::next(at)->first;
    std::vector<double> values;
    for (int i = 1; i <= values_in_a_round; ++i)
      values.push_back(low * std::pow(high / low, i / (values_in_a_round + 1.0)));
    return values;
  }

  /// As far as the values that fit as well reach, and at least half way to the nearest that was
  /// tried.
  double uncertainty(double found) const {
    double reach = 0;
    double nearest = is_whole() ? 0 : HUGE_VAL;
    for (const auto& [value, error] : errors_) {
      if (error <= indistinct * errors_.at(found)) reach = std::max(reach, std::abs(value - found));
      if (value != found) nearest = std::min(nearest, std::abs(value - found));
    }
    return std::max(reach, nearest / 2);
  }

  const Parameter& parameter_;
  const ErrorsUnder& errors_under_;
  Errors errors_;  // by value
};

}  // namespace

Variant Parameter::at(double value) const {
  return {taps, [this, value](Recipe& recipe, const Site& /*site*/) {
            if (specified(recipe) == 0) return false;
            set(recipe, value);
            return true;
          }};
}

const std::vector<Parameter>& parameters() {
  static const std::vector<Parameter> all = make_parameters();
  return all;
}

std::optional<ParameterFit> fit_parameter(const Parameter& parameter, const Recipe& recipe,
                                          const ErrorsUnder& errors_under) {
  const double expected = parameter.specified(recipe);
  return expected > 0 ? ParameterSearch(parameter, errors_under).run(expected) : std::nullopt;
}

std::optional<ParameterFit> best_parameter(
    const std::function<const Recipe*(const Parameter&)>& recipe_with,
    const ErrorsUnder& errors_under) {
  std::optional<ParameterFit> best;
  for (const Parameter& parameter : parameters()) {
    const Recipe* recipe = recipe_with(parameter);
    if (recipe == nullptr) continue;
    const std::optional<ParameterFit> fit = fit_parameter(parameter, *recipe, errors_under);
    if (fit && (!best || fit->error_left < best->error_left)) best = fit;
  }
  return best;
}

std::vector<ParameterFit> parameters_changed(Tap tap, const Recipe& specified,
                                             const Recipe& faulty) {
  std::vector<ParameterFit> changes;
  for (const Parameter& parameter : parameters()) {
    if (std::ranges::count(parameter.taps, tap) == 0) continue;
    const double expected = parameter.specified(specified);
    const double found = parameter.specified(faulty);
    if (expected > 0 && found != expected && std::isfinite(found))
      changes.push_back({&parameter, expected, found, 0, 0});
  }
  return changes;
}

}  // namespace step5
