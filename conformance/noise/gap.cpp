#include "conformance/noise/gap.hpp"

namespace step5::noise {
namespace {

bool has_long_sums(const oracle::Recipe& recipe) {
  return std::holds_alternative<oracle::ops::Linear>(recipe.op) ||
         std::holds_alternative<oracle::ops::ExpertLinear>(recipe.op) ||
         std::holds_alternative<oracle::ops::Attention>(recipe.op) ||
         std::holds_alternative<oracle::ops::RegionScores>(recipe.op);
}

Index bytes_in_a_row(const Graph& graph, NodeId node) {
  return graph[node].row.width() * Index{sizeof(float)};
}

/// The first node at which faults are supposed. The text model's gap is open in the target's layer,
/// and in the one before if the trace lacks its output. A tower makes no choices that could be lost
/// on the way, so its gap is open as far back as a few reruns can be held.
NodeId first_open(const Graph& graph, NodeId target, const Positions& rows, const Demand& gaps,
                  Index budget) {
  const auto start_of = [&](NodeId node) { return graph.start_of_layer(graph[node].id.layer); };
  const NodeId residual = graph.residual_before(target);
  if (!gaps.contains(residual) || graph[residual].id.tap == Tap::embed) return start_of(target);
  if (!graph.model().config.is_tower())
    return start_of(shared(gaps.at(residual), rows).empty() ? target : residual);
  Index bytes = 0;
  NodeId first = start_of(residual);
  for (const auto& [node, positions] : std::vector(gaps.rbegin(), gaps.rend())) {
    bytes += bytes_in_a_row(graph, node) * std::ssize(positions);
    if (bytes > budget) break;
    first = std::min(first, start_of(node));
  }
  return first;
}

}  // namespace

bool is_far(const Evidence& evidence, NodeId target, const Positions& rows) {
  const Graph& graph = evidence.graph();
  Demand gaps = evidence.gaps_before(target, rows);
  gaps[target] = rows;
  std::map<NodeId, int> sums_on_the_way;
  for (const auto& [node, positions] : gaps) {
    if (node != target && graph[node].recipe.is_choice()) return true;
    const auto* norm = std::get_if<oracle::ops::Norm>(&graph[node].recipe.op);
    if (norm != nullptr && norm->hides_offset) return true;
    int sums = 0;
    for (const NodeId input : graph[node].inputs) sums = std::max(sums, sums_on_the_way[input]);
    sums_on_the_way[node] = sums + (has_long_sums(graph[node].recipe) ? 1 : 0);
  }
  return sums_on_the_way[target] > 1;
}

Family::Family(NodeId first, const Edits& edits, Manner noisy, Index noise_reruns, bool has_doubt)
    : noise_reruns_(noise_reruns) {
  all_.push_back({Role::base, {}, first, edits});
  for (Index i = 0; i < noise_reruns; ++i) {
    all_.push_back({Role::noise, noisy, first, edits});
    all_.back().manner.seed = noisy.seed + static_cast<std::uint32_t>(i) * 0x9E3779B9U;
  }
  if (has_doubt) all_.push_back({Role::doubt, {}, first, edits});
}

void Family::run(Rerunner& rerunner, NodeId target, const Positions& rows, Choices& choices) {
  std::vector<Rerunner::Request> requests;
  for (Rerun& rerun : all_) requests.push_back({&rerun, rows});
  rerunner.run(target, requests, std::bind_front(&Choices::choose, &choices));
}

void Family::keep_only(const std::function<bool(NodeId)>& is_kept) {
  const auto is_dropped = [&](const auto& entry) { return !is_kept(entry.first); };
  for (Rerun& rerun : all_) {
    std::erase_if(rerun.values, is_dropped);
    std::erase_if(rerun.done, is_dropped);
  }
}

Ancestry::Ancestry(Rerunner& rerunner)
    : rerunner_(rerunner), family_(0, {}, {.seed = 0xA5CE57}, noise_reruns, true) {}

void Ancestry::expect(const Demand& targets) {
  for (const auto& [node, rows] : rerunner_.evidence().gaps_before(targets)) {
    if (role_of(rerunner_.graph()[node].id.tap) == Tap::out)
      plan_[node] = united(plan_[node], rows);
  }
}

void Ancestry::advance_to(NodeId first) {
  const Graph& graph = rerunner_.graph();
  while (!plan_.empty() && plan_.begin()->first < first) {
    const auto planned = plan_.extract(plan_.begin());
    const NodeId out = planned.key();
    Index row_bytes = 0;
    for (NodeId node = graph.start_of_layer(graph[out].id.layer); node <= out; ++node) {
      row_bytes += bytes_in_a_row(graph, node) * std::ssize(family_.all());
    }
    const auto is_latest = [&](NodeId node) {
      return node == out ||
             (node == graph.residual_before(out) && graph[node].id.tap != Tap::embed);
    };
    const Index block_rows = ceil_div(rerunner_.bench().rows_budget(), row_bytes);
    for (const Positions& block : in_blocks(planned.mapped(), block_rows)) {
      Choices choices({}, false);
      family_.run(rerunner_, out, block, choices);
      family_.keep_only(
          [&](NodeId node) { return is_latest(node) || is_history(graph[node].id.tap); });
    }
    family_.keep_only(is_latest);
    rerunner_.bench().drop_weights();
    rerunner_.port().drop_before(out);
    graph.model().source->release_pages();
  }
}

void Ancestry::hand_down(Rerun& rerun, Index noise_number) {
  const Rerun& ancestor = rerun.role == Role::noise   ? family_.noise(noise_number % noise_reruns)
                          : rerun.role == Role::doubt ? *family_.doubt()
                                                      : family_.base();
  for (const auto& [node, value] : ancestor.values) {
    if (node >= rerun.first) break;
    rerun.values[node] = value;
    rerun.done[node] = value.positions;
  }
}

Gap::Gap(Rerunner& its_rerunner, Ancestry& its_ancestry, NodeId its_target, const Positions& rows)
    : rerunner(its_rerunner), ancestry(its_ancestry), target(its_target) {
  const Graph& graph = rerunner.graph();
  const Tap role = role_of(graph[target].id.tap);
  Demand gaps = rerunner.gaps_before(target, rows);
  first = first_open(graph, target, rows, gaps, rerunner.bench().rows_budget() / 2);
  if (graph[target].stage != Stage::input && (role == Tap::attn_residual || role == Tap::out)) {
    origin = graph[target].inputs[0];
    if (role == Tap::out && gaps.contains(*origin)) origin = graph[*origin].inputs[0];
  }

  gaps[target] = rows;
  std::set<NodeId> feeds_history;
  for (const auto& [node, positions] : std::vector(gaps.rbegin(), gaps.rend())) {
    const oracle::Recipe& recipe = graph[node].recipe;
    for (Index i = 0; i < std::ssize(graph[node].inputs); ++i) {
      if (feeds_history.contains(node) || graph[node].reaches[i]) {
        feeds_history.insert(graph[node].inputs[i]);
      }
    }
    const bool is_open = node >= first;
    reaches_back |= !is_open && graph[node].id.tap != Tap::embed;
    if (recipe.is_choice() && node != target) {
      is_open && !feeds_history.contains(node)
          ? void(followed.insert(node))
          : void(has_doubt |= !contested(graph.model().config, recipe, positions).empty());
    }
    if (!is_open) continue;
    nodes.insert(node);
    row_bytes += bytes_in_a_row(graph, node);
    if (feeds_history.contains(node))
      history_bytes += bytes_in_a_row(graph, node) * std::ssize(positions);
  }
}

bool Gap::is_touched_by(const Edits& edits) const {
  return std::ranges::any_of(nodes, [&](NodeId node) { return rerunner.is_edited(edits, node); });
}

Index Gap::block_rows(Index reruns) const {
  return ceil_div(rerunner.bench().rows_budget(), reruns * std::max<Index>(row_bytes, 1));
}

}  // namespace step5::noise
