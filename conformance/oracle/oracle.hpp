// The FP64 oracle. Each op takes uncertain inputs of any precision, and gives its result before
// the last rounding, with the room that a correct port has.
#pragma once

#include <functional>

#include "conformance/oracle/ops.hpp"
#include "conformance/oracle/uncertain.hpp"
#include "ref_cpu/model/moves.hpp"

namespace step5::oracle {

/// Which ports count as correct.
enum class Tolerance {
  conformant,   ///< they round where the specification does
  approximate,  ///< any rounding may be removed or added, and products' inputs may be 8-bit
};

/// The rows that meet one matrix of a stack, and where each one's results go.
struct Projection {
  Index matrix = 0;
  ScaleGrid scales;
  std::vector<std::vector<Uncertain>> inputs;
  std::vector<std::span<Uncertain>> outputs;
};

struct Summation;  // grid.hpp

/// Takes products in FP32. Its own error has at most 1.3% of the variance that a port's may have,
/// if the sums have at least this many terms.
using Projector =
    std::function<void(const ExpertStack&, std::span<const Projection>, const Summation&)>;
constexpr Index least_projector_depth = 1024;

struct Arithmetic {
  const Recipe& recipe;
  Tolerance tolerance = Tolerance::conformant;
  Projector projector;  ///< without one, all products are taken in FP64

  /// A rounding that the specification calls for.
  Uncertain round(Uncertain x, Format format) const;
  /// A value that an approximate port may have narrowed to BF16.
  Uncertain narrowed(Uncertain x) const;
  /// A product that is rounded to `format`, if that is not FP32.
  Uncertain times(Uncertain x, Uncertain y, Format format) const;
  /// The inputs of a product, which an approximate port may have quantised.
  void quantized(std::span<Uncertain> x) const;
  /// The inputs of a product, replaced by what the coding makes of them.
  void encode(const Coding& coding, std::span<Uncertain> x) const;
};

using Operands = std::vector<const Estimates*>;

/// For any recipe but a choice, which choice.hpp handles.
Estimates evaluate(const Arithmetic& a, const Operands& given);

/// Applies the recipe's last rounding, which makes a result into another op's input.
void round_output(const Arithmetic& a, Estimates& result);

// norms.cpp
Estimates apply(const ops::Norm& op, const Arithmetic& a, const Estimates& x);

// products.cpp
Estimates apply(const ops::Embed& op, const Arithmetic& a, const Estimates& tokens);
Estimates apply(const ops::Linear& op, const Arithmetic& a, const Estimates& x);
Estimates apply(const ops::ExpertLinear& op, const Arithmetic& a, const Estimates& x,
                const Estimates& ids);

// tower.cpp
Estimates apply(const ops::AddPositions& op, const Arithmetic& a, const Estimates& x);
Estimates apply(const ops::GridRope& op, const Arithmetic& a, const Estimates& x);
Estimates apply(const ops::QuickGelu& op, const Arithmetic& a, const Estimates& x);
Estimates apply(const LayerScale& op, const Arithmetic& a, const Estimates& x);

template <class Move, class... Tables>
auto apply(const Move& op, const Arithmetic& /*a*/, const Tables&... x)
    -> decltype(moved(op, x...)) {
  return moved(op, x...);
}

// indexer.cpp
Estimates apply(const ops::Summarize& op, const Arithmetic& a, const Estimates& keys,
                const Estimates& z);
Estimates apply(const ops::RegionScores& op, const Arithmetic& a, const Estimates& q,
                const Estimates& weights, const Estimates& summaries);

// coding.cpp. The rotation is its own inverse.
void rotate_by_hadamard(std::span<Uncertain> x, Index size);

// attention.cpp. `regions` is null on a sliding layer.
Estimates attend(const ops::Attention& op, const Arithmetic& a, const Estimates& q,
                 const Estimates& keys, const Estimates& values, const Estimates* regions);

// elementwise.cpp
Estimates apply(const ops::HeadGate& op, const Arithmetic& a, const Estimates& heads,
                const Estimates& gates);
Estimates apply(const ops::Add& op, const Arithmetic& a, const Estimates& x, const Estimates& y);
Estimates apply(const ops::SwiGlu& op, const Arithmetic& a, const Estimates& gate,
                const Estimates& up);
Estimates apply(const ops::RouterWeights& op, const Arithmetic& a, const Estimates& logits,
                const Estimates& ids);
Estimates apply(const ops::RoutedSum& op, const Arithmetic& a, const Estimates& outputs,
                const Estimates& weights);

/// Each expert's score before the bias.
std::vector<Uncertain> router_affinities(const RouterScoring& scoring, const Arithmetic& a,
                                         std::span<const Uncertain> logits);

/// Fills a table row by row, across the threads.
Estimates for_each_row(const Positions& positions, Index width,
                       const std::function<void(Index row, std::span<Uncertain> result)>& fill);

}  // namespace step5::oracle
