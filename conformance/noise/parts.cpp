#include "conformance/noise/parts.hpp"

#include "conformance/noise/limits.hpp"
#include "conformance/noise/steps.hpp"
#include "conformance/report/pattern.hpp"

namespace step5::noise {
namespace {

/// Small enough for the final norm to be linear in it.
constexpr float nudge = 1.0F / 16;
/// Behind the head each part costs a rerun, so single heads and experts need a small vocabulary.
constexpr Index widest_for_fine_parts = 1024;

struct Addend {
  NodeId node;
  std::optional<Gain> gain;
};

/// The node itself unless it is a residual, and what it adds up within its layer.
void list_addends(const Gap& gap, const Addend& sum, std::vector<Addend>& addends) {
  const Node& op = gap.rerunner.graph()[sum.node];
  if (role_of(op.id.tap) != Tap::out && role_of(op.id.tap) != Tap::attn_residual)
    addends.push_back(sum);
  if (!std::holds_alternative<oracle::ops::Add>(op.recipe.op)) return;
  for (Index i = 0; i < 2; ++i) {
    const NodeId input = op.inputs[i];
    if (gap.nodes.contains(input) && gap.rerunner.graph()[input].id.layer == op.id.layer)
      list_addends(gap, {input, Gain{sum.node, i}}, addends);
  }
}

Gain head_gain(NodeId node, Heads heads, Index head) {
  return {node, 0, heads.count * heads.dim, head * heads.dim, (head + 1) * heads.dim};
}

Gain expert_gain(NodeId node, Index expert) { return {.node = node, .input = 1, .expert = expert}; }

}  // namespace

double PartFactor::threshold(double precision_factor) const {
  return precision_factor + limits::deviations * estimate.error;
}

void PartFits::add(Study& study) {
  if (study.is_of_choice()) return;
  const Gap& gap = study.gap();
  std::vector<Addend> addends;
  list_addends(gap, {gap.target}, addends);
  for (const auto& [node, gain] : addends) add_addend(study, node, gain);
  const Graph& graph = gap.rerunner.graph();
  if (stage_of(graph[gap.target].id.tap) != Stage::output) return;
  NodeId last_output = gap.target;
  while (!is_residual(graph[last_output].id.tap)) --last_output;
  if (gap.nodes.contains(last_output)) add_through_head(study, last_output);
}

Projection* PartFits::fit(std::string_view name, std::optional<Index> index,
                          const std::optional<Gain>& gain) {
  return &fits_[name].try_emplace(index, Fit{gain}).first->second.projection;
}

void PartFits::add_addend(Study& study, NodeId node, const std::optional<Gain>& gain) {
  const Node& op = study.gap().rerunner.graph()[node];
  Projection* whole = fit(part_name(op.id.tap), {}, gain);
  study.project(Rerunner::result(study.family().base(), node, study.rows()), {},
                [&](Index, Index) { return std::pair(whole, 1.0); });
  if (op.id.tap == Tap::attn_out) add_heads(study, node);
  if (std::holds_alternative<oracle::ops::RoutedSum>(op.recipe.op)) add_experts(study, node);
}

// The last layer's parts are no addends of the logits, so each one's direction is found by nudging
// it.
void PartFits::add_through_head(Study& study, NodeId last_output) {
  const Gap& gap = study.gap();
  const Graph& graph = gap.rerunner.graph();
  const Config& config = graph.model().config;
  Rerun smooth{Role::smooth, {.is_smooth = true}, gap.first, study.family().base().edits};
  gap.ancestry.hand_down(smooth);
  std::vector<Rerun> children;
  std::vector<Projection*> fits;
  const auto add = [&](std::string_view name, std::optional<Index> index, Gain gain) {
    const auto same = std::ranges::find_if(smooth.edits.gains, [&](const Gain& other) {
      return std::tie(other.node, other.input, other.first, other.end, other.expert, other.last) ==
             std::tie(gain.node, gain.input, gain.first, gain.end, gain.expert, gain.last);
    });
    const float supposed = same == smooth.edits.gains.end() ? 1 : same->factor;
    if (supposed == 0) return;
    fits.push_back(fit(name, index, gain));
    gain.factor += nudge / supposed;  // gains multiply
    children.push_back(smooth.child({{}, {gain}}));
  };
  std::vector<Addend> addends;
  list_addends(gap, {last_output}, addends);
  for (const auto& [node, gain] : addends) {
    add(part_name(graph[node].id.tap), {}, *gain);
    if (graph[gap.target].row.width() > widest_for_fine_parts) continue;
    for (Index head = 0; graph[node].id.tap == Tap::attn_out && head < config.heads.count; ++head)
      add("head", head, head_gain(node, config.heads, head));
    for (Index expert = 0; graph[node].id.tap == Tap::routed_out && expert < config.experts;
         ++expert)
      add("expert", expert, expert_gain(node, expert));
  }
  study.run_children(children, std::vector(children.size(), study.rows()),
                     [&](Index i, Rerun& child) {
                       const auto nudged = child.values.find(gap.target);
                       if (nudged == child.values.end()) return;
                       study.project(nudged->second,
                                     Rerunner::result(smooth, gap.target, nudged->second.positions),
                                     [&](Index, Index) { return std::pair(fits[i], 1.0 / nudge); });
                     });
}

void PartFits::add_heads(Study& study, NodeId node) {
  Rerunner& rerunner = study.gap().rerunner;
  const Node& op = rerunner.graph()[node];
  const Config& config = rerunner.graph().model().config;
  const Index heads = config.heads.count;
  std::vector<Projection*> fits;
  for (Index head = 0; head < heads; ++head) {
    fits.push_back(fit("head", head, head_gain(node, config.heads, head)));
  }
  const Rerun& base = study.family().base();
  const oracle::Recipe recipe = rerunner.recipe(base, node);
  const Index row_bytes = heads * config.hidden * Index{sizeof(float)};
  for (const Positions& rows : in_blocks(Rerunner::result(base, node, study.rows()).positions,
                                         ceil_div(rerunner.bench().scratch_budget(), row_bytes))) {
    const Step step{&recipe, op.id.tap, {}, 0, rows, {rerunner.gather(base, op.inputs[0], rows)}};
    study.project(product_by_head(rerunner.bench(), step, heads), {},
                  [&](Index, Index head) { return std::pair(fits[head], 1.0); });
  }
}

void PartFits::add_experts(Study& study, NodeId node) {
  Rerunner& rerunner = study.gap().rerunner;
  const Graph& graph = rerunner.graph();
  const Rerun& base = study.family().base();
  const Positions rows = Rerunner::result(base, node, study.rows()).positions;
  const auto rows_of = [&](NodeId input) { return rerunner.gather(base, input, rows); };
  const Rows ids =
      rerunner.bench().download(rows_of(graph.find({graph[node].id.layer, Tap::router_ids})));
  const Rows weights = rerunner.bench().download(rows_of(graph[node].inputs[1]));
  study.project(rows_of(graph[node].inputs[0]), {}, [&](Index row, Index slot) {
    const auto expert = static_cast<Index>(ids[row][slot]);
    return std::pair(fit("expert", expert, expert_gain(node, expert)), double{weights[row][slot]});
  });
}

std::vector<PartFactor> PartFits::factors() const {
  std::vector<PartFactor> factors;
  for (const auto& [name, family] : fits_) {
    std::vector<const Projection*> all;
    for (const auto& [index, each] : family) all.push_back(&each.projection);
    const auto concentration =
        all.size() > 1 ? std::optional(Projection::concentration(all)) : std::nullopt;
    for (const auto& [index, each] : family) {
      Positions rows = each.projection.rows();
      std::ranges::stable_sort(rows);  // quick on a few sorted runs
      if (rows.empty()) continue;
      factors.push_back({name, index, each.gain, each.projection.estimate(concentration), rows});
    }
  }
  return factors;
}

}  // namespace step5::noise
