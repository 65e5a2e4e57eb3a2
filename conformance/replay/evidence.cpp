#include "conformance/replay/evidence.hpp"

#include "conformance/oracle/choice.hpp"

namespace step5 {

using oracle::Estimates;
using oracle::Uncertain;

Evidence::Evidence(const Graph& graph, const Trace& trace) : graph_(graph), trace_(trace) {
  for (const Node& node : graph.nodes()) taps_.push_back(trace.find(node.id));
}

const Positions& Evidence::known(NodeId node) const {
  static const Positions none;
  return taps_[node] != nullptr ? taps_[node]->positions() : none;
}

Positions Evidence::checkable(NodeId node) const {
  const auto found = unchecked_.find(node);
  return found == unchecked_.end() ? known(node) : without(known(node), found->second);
}

Estimates Evidence::usable_rows(NodeId node, const Positions& positions) const {
  const Positions present = shared(positions, known(node));
  if (present.empty()) return {};
  const oracle::Recipe& recipe = graph_[node].recipe;
  const Rows stored = taps_[node]->read(present);

  Positions usable;
  for (const Index position : present) {
    const auto row = stored.at(position);
    if (recipe.is_choice() ? oracle::read_choice(recipe, position, row).has_value()
                           : std::ranges::all_of(row, [](float x) { return std::isfinite(x); })) {
      usable.push_back(position);
    }
  }

  const bool is_mask = std::holds_alternative<oracle::ops::SelectRegions>(recipe.op);
  const Index width = is_mask ? oracle::choice_width(recipe) : stored.width();
  return oracle::for_each_row(usable, width, [&](Index row, std::span<Uncertain> result) {
    const Index position = usable[row];
    if (is_mask) {
      const std::vector<oracle::Chosen> sets = *read_choice(recipe, position, stored.at(position));
      for (Index i = 0; i < std::ssize(sets); ++i) {
        write_choice(recipe, position, i, sets[i], {}, result);
      }
      return;
    }
    const oracle::Format storage = oracle::format_of(taps_[node]->storage(position));
    std::ranges::transform(stored.at(position), result.begin(), [&](double x) {
      return storage.step(x) > recipe.actual_output().step(x)
                 ? Uncertain(x).off_by(storage.step(x) / 2)
                 : x;
    });
  });
}

Demand Evidence::gaps_before(NodeId target, const Positions& positions) const {
  return gaps_before(Demand{{target, positions}});
}

Demand Evidence::gaps_before(const Demand& targets) const {
  return graph_.gaps_before(targets,
                            [this](NodeId node) -> const Positions& { return known(node); });
}

Positions Evidence::rows_with_inputs(NodeId node, Positions rows) const {
  const oracle::Recipe& recipe = graph_[node].recipe;
  for (Index i = 0; i < std::ssize(graph_[node].inputs); ++i) {
    const NodeId input = graph_[node].inputs[i];
    if (input == tokens_node || graph_[input].id.tap == Tap::embed) continue;
    const Positions moved = is_move(graph_[input].id.tap)
                                ? rows_with_inputs(input, rows_needed(recipe, i, rows))
                                : Positions();
    const Positions& present = is_move(graph_[input].id.tap) ? moved : known(input);
    if (!graph_[node].reaches[i]) {
      rows = shared(rows, present);
      continue;
    }
    if (std::ssize(present) == graph_.rows(input)) continue;
    std::erase_if(rows, [&](Index row) {
      const Positions needed = rows_needed(recipe, i, {row});
      if (needed.empty()) return false;
      const auto first = std::ranges::lower_bound(present, needed.front());
      return !std::includes(first, present.end(), needed.begin(), needed.end());
    });
  }
  // Rows in the first region have no scores, so alone they would pass with nothing compared.
  const auto* scores = std::get_if<oracle::ops::RegionScores>(&recipe.op);
  if (scores != nullptr && !rows.empty() && rows.back() < scores->indexer.region) return {};
  return rows;
}

std::optional<oracle::Recipe> Evidence::supposing(const Variant& fault, NodeId node) const {
  std::optional<oracle::Recipe> recipe = fault.recipe_for(graph_, node);
  if (!recipe || !recipe->reads) return recipe;
  const NodeId source = graph_.find(*recipe->reads);
  const bool is_near = graph_[source].depth + 1 >= graph_[node].depth;
  return is_near || std::ssize(known(source)) >= graph_.rows(node) ? recipe : std::nullopt;
}

bool Evidence::outruns_storage(NodeId node, const Variant& fault) const {
  if (node == tokens_node) return false;
  if (is_move(graph_[node].id.tap)) {
    return std::ranges::any_of(graph_[node].inputs,
                               [&](NodeId in) { return outruns_storage(in, fault); });
  }
  if (taps_[node] == nullptr) return false;
  const std::optional<oracle::Recipe> recipe = fault.recipe_for(graph_, node);
  const int stored = oracle::format_of(taps_[node]->storage(known(node).front())).digits;
  return recipe && recipe->actual_output().digits >
                       std::max(stored, graph_[node].recipe.actual_output().digits);
}

bool Evidence::reveals_choice(NodeId choice, Index position) const {
  using enum Tap;
  const auto [layer, tap] = graph_[choice].id;
  std::vector<TapId> witnesses{{layer, out}};
  if (layer + 1 == std::ssize(graph_.model().layers)) {
    witnesses.push_back(output_tap(graph_.model().config, final_norm));
  }
  for (const Tap next : tap == regions
                            ? std::vector{attn_heads, attn_gated, attn_out, attn_residual}
                            : std::vector{routed_out, ffn_out}) {
    witnesses.push_back({layer, next});
  }
  return std::ranges::any_of(witnesses, [&](TapId id) {
    const TraceTap* witness = trace_.find(id);
    return witness != nullptr && std::ranges::binary_search(witness->positions(), position);
  });
}

}  // namespace step5
