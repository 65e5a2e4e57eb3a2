#include "conformance/port/local_faults.hpp"

namespace step5::port {

void nudge(Tap tap, std::span<float> row, Index column) {
  const oracle::Format format = oracle::format_of(type_of(tap));
  const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
  const double tenth = std::sqrt(squares / static_cast<double>(row.size())) / 10;
  row[column] =
      static_cast<float>(format.round(row[column] + std::max(tenth, format.step(row[column]))));
}

std::vector<LocalFault> local_faults(const Graph& graph) {
  const Config& config = graph.model().config;
  const Index tokens = graph.tokens();
  const Index moe =
      std::ranges::find(config.layers, true, &LayerConfig::moe) - config.layers.begin();
  const Index last = std::ssize(config.layers) - 1;

  const auto one_element = [=](const std::vector<Rows>& in, const Compute& compute) {
    Rows y = compute(in);
    nudge(Tap::expert_out, y[tokens / 3], y.width() / 2);
    return y;
  };
  const auto neighbour_expert = [=](std::vector<Rows> in, const Compute& compute) {
    std::ranges::replace(
        in[1].values(), in[1][tokens / 2][0],
        std::fmod(in[1][tokens / 2][0] + 1.0F, static_cast<float>(config.experts)));
    return compute(in);
  };
  const auto stale_value_row = [=](std::vector<Rows> in, const Compute& compute) {
    std::ranges::copy(in[2][tokens / 2 - 1], in[2][tokens / 2].begin());
    return compute(in);
  };
  const auto last_block_dropped = [](std::vector<Rows> in, const Compute& compute) {
    for (Index row = 0; row < in[0].size(); ++row) std::ranges::fill(in[0][row].last(16), 0.0F);
    return compute(in);
  };
  const auto stale_gate_in_decode = [=](std::vector<Rows> in, const Compute& compute) {
    for (Index row = tokens - tokens / 6; row < tokens; ++row) {
      std::ranges::copy(in[1][row - 1], in[1][row].begin());
    }
    return compute(in);
  };
  const auto unrotated_past_length = [=](const std::vector<Rows>& in, const Compute& compute) {
    Rows y = compute(in);
    for (Index row = 2 * tokens / 3; row < tokens; ++row) {
      Rows at_zero({0}, y.width());
      std::ranges::copy(in[0][row], at_zero[0].begin());
      std::ranges::copy(compute({at_zero})[0], y[row].begin());
    }
    return y;
  };

  return {{"one element", {moe, Tap::expert_out}, one_element},
          {"one expert", {moe, Tap::expert_up}, neighbour_expert},
          {"one stale cache row", {1, Tap::attn_heads}, stale_value_row},
          {"the last block of K", {last, Tap::attn_out}, last_block_dropped},
          {"only decode steps", {1, Tap::attn_gated}, stale_gate_in_decode},
          {"only past some length", {0, Tap::k_rope}, unrotated_past_length}};
}

}  // namespace step5::port
