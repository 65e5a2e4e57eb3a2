#include "conformance/port/port.hpp"

#include "conformance/oracle/choice.hpp"
#include "conformance/port/kernels.hpp"
#include "golden/regions.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/model/inputs.hpp"

namespace step5::port {
namespace {

using oracle::Estimates;
using oracle::Recipe;

template <class To, class From, class Convert>
Table<To> converted(const Table<From>& from, Convert convert) {
  Table<To> to(from.positions(), from.width());
  std::ranges::transform(from.values(), to.values().begin(), convert);
  return to;
}

Estimates exactly(const Rows& rows) {
  return converted<oracle::Uncertain>(rows, [](float x) { return x; });
}

Rows centres(const Estimates& estimates) {
  return converted<float>(estimates,
                          [](oracle::Uncertain x) { return static_cast<float>(x.value); });
}

Rows choose(const Style& style, const Recipe& recipe, const Estimates& scores) {
  return centres(
      oracle::for_each_row(scores.positions(), choice_width(recipe), [&](Index row, auto y) {
        const Index position = scores.position(row);
        const auto contests = contests_of({recipe}, scores[row], position);
        for (Index i = 0; i < std::ssize(contests); ++i) {
          oracle::Chosen chosen = contests[i].winners();
          if (style.reverses_slots) std::ranges::reverse(chosen);
          write_choice(recipe, position, i, chosen, {}, y);
        }
      }));
}

/// Ops without long sums are the oracle's: FP64 inside, which is not the project's way either.
Rows compute(const Style& style, const Recipe& recipe, const std::vector<Rows>& rows) {
  if (recipe.is_choice()) return choose(style, recipe, exactly(rows.front()));
  const auto unrounded = [&]<class Known>(const Known& op) {
    if constexpr (std::is_invocable_v<Kernels, Known, Inputs>) {
      Inputs inputs;
      for (const Rows& each : rows) inputs.push_back(&each);
      return Kernels{style, recipe}.with_edits(op, inputs);
    } else {
      std::vector<Estimates> estimates(rows.size());
      oracle::Operands operands;
      for (std::size_t i = 0; i < rows.size(); ++i)
        operands.push_back(&(estimates[i] = exactly(rows[i])));
      return centres(oracle::evaluate({recipe}, operands));
    }
  };
  Rows result = std::visit(unrounded, recipe.op);
  const oracle::Format output = recipe.actual_output();
  for (float& x : result.values()) x = static_cast<float>(output.round(x));
  return result;
}

Recipe in_style(Recipe recipe, const Style& style, TapId id) {
  if (auto* rope = std::get_if<oracle::ops::GridRope>(&recipe.op); rope && style.keeps_fp32_angles)
    rope->angles = oracle::f32;
  if (auto* product = std::get_if<oracle::ops::Linear>(&recipe.op);
      product && style.rounds_before_bias)
    product->before_bias = oracle::bf16;
  if (style.in_place_of_bf16 != oracle::bf16) recipe.in_place_of_bf16 = style.in_place_of_bf16;
  if (style.in_place_of_e4m3 != oracle::e4m3) recipe.in_place_of_e4m3 = style.in_place_of_e4m3;
  if (auto* norm = std::get_if<oracle::ops::Norm>(&recipe.op)) {
    if (style.shifts_stages) norm->position_offset = id.mtp().value_or(-1) + 1;
    for (Index j = 1; j < std::ssize(norm->frequencies); ++j) {
      const auto ulps = static_cast<int>(random_bits(style.seed, j) % (2 * style.rope_ulps + 1));
      norm->frequencies[j] = float_from(bits_of(norm->frequencies[j]) + ulps - style.rope_ulps);
    }
  }
  return recipe;
}

std::vector<std::int32_t> packed_regions(const Config& config, const Rows& mask) {
  const Index regions = mask.width() / config.heads.groups;
  std::vector<std::int32_t> words;
  for (Index line = 0; line < mask.size() * config.heads.groups; ++line) {
    for (Index id = 0; id < regions; ++id) {
      if (part(mask.values(), line, regions)[id] == 0) continue;
      words.push_back(
          pack_region(id, mask.position(line / config.heads.groups), config.indexer.region));
    }
    words.resize((line + 1) * (config.indexer.topk + 1), -1);
  }
  return words;
}

}  // namespace

Run run(const Graph& graph, std::span<const Token> tokens, const Style& style,
        const Defects& defects, const std::optional<ImageInput>& image) {
  const Config& config = graph.model().config;
  const Rows image_rows = image ? placed(*image, config, tokens) : Rows();
  Run values;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto faulty =
        defects.fault != nullptr ? defects.fault->recipe_for(graph, id) : std::nullopt;
    const Recipe recipe = in_style(faulty.value_or(node.recipe), style, node.id);
    const Index count = graph.rows(id);
    if (count == 0 && node.id.mtp()) {
      values.emplace_back();
      continue;
    }
    const Positions rows = position_range(node.id.tap == Tap::logits ? count - 1 : 0, count);
    std::vector<Rows> inputs;
    for (Index i = 0; i < std::ssize(node.inputs); ++i) {
      const NodeId input = graph.input_of(id, recipe, i);
      if (input != tokens_node) {
        inputs.push_back(node.reaches[i] ? values[input] : values[input].select(rows));
      } else {
        inputs.push_back(config.is_tower()
                             ? image_rows
                             : inputs_at(rows_needed(recipe, i, rows), tokens, image_rows));
      }
    }

    const Compute op = [&](const std::vector<Rows>& in) { return compute(style, recipe, in); };
    const auto local = defects.local.find(node.id);
    values.push_back(local == defects.local.end() ? op(inputs) : local->second(inputs, op));
  }
  return values;
}

bool any_tap(TapId /*id*/) { return true; }
bool layer_output(TapId id) { return is_layer_output(id.tap); }

void write_trace(const Graph& graph, std::span<const Token> tokens, const Run& values,
                 const TapFilter& keeps, const Path& path, const std::optional<ImageInput>& image) {
  const Config& config = graph.model().config;
  std::vector<NodeId> kept;
  std::vector<TensorSpec> specs;
  for (NodeId node = 0; node < graph.size(); ++node) {
    const TapId id = graph[node].id;
    if (is_move(id.tap) || !keeps(id) || (id.mtp() && graph.rows(node) == 0)) continue;
    kept.push_back(node);
    Shape shape = row_shape(config, id.tap, graph.tokens());
    shape.insert(shape.begin(), values[node].size());
    specs.push_back({id.name(), type_of(id.tap) == DType::i32 ? DType::i32 : DType::f32, shape});
  }

  TraceWriter file(path, specs, config, tokens, image);
  for (const NodeId node : kept) {
    const TapId id = graph[node].id;
    if (id.tap == Tap::regions) {
      const std::vector<std::int32_t> words = packed_regions(config, values[node]);
      file.append(id.name(), std::as_bytes(std::span(words)));
    } else {
      file.append(id.name(), values[node].values());
    }
  }
  file.commit();
}

}  // namespace step5::port
