#include "conformance/noise/parts.hpp"

#include "conformance/noise/limits.hpp"
#include "conformance/noise/steps.hpp"
#include "conformance/report/pattern.hpp"

namespace step5::noise {

double PartFactor::threshold(double precision_factor) const {
  return precision_factor + limits::deviations * estimate.error;
}

void PartFits::add(Study& study) {
  if (!study.is_of_choice()) add_addends(study, study.gap().target, {});
}

Projection* PartFits::fit(std::string_view name, std::optional<Index> index,
                          const std::optional<Gain>& gain) {
  return &fits_[name].try_emplace(index, Fit{gain}).first->second.projection;
}

void PartFits::add_addends(Study& study, NodeId node, const std::optional<Gain>& gain) {
  const Gap& gap = study.gap();
  const Node& op = gap.rerunner.graph()[node];
  const Rerun& base = study.family().base();
  const bool is_residual = op.id.tap == Tap::out || op.id.tap == Tap::attn_residual;
  if (!is_residual) {
    Projection* whole = fit(part_name(op.id.tap), {}, gain);
    study.project(Rerunner::result(base, node, study.rows()), {},
                  [&](Index, Index) { return std::pair(whole, 1.0); });
  }
  if (op.id.tap == Tap::attn_out) add_heads(study, node);
  if (std::holds_alternative<oracle::ops::RoutedSum>(op.recipe.op)) add_experts(study, node);
  if (!std::holds_alternative<oracle::ops::Add>(op.recipe.op)) return;
  for (Index i = 0; i < 2; ++i) {
    const NodeId input = op.inputs[i];
    if (gap.nodes.contains(input) && gap.rerunner.graph()[input].id.layer == op.id.layer) {
      add_addends(study, input, Gain{node, i});
    }
  }
}

void PartFits::add_heads(Study& study, NodeId node) {
  Rerunner& rerunner = study.gap().rerunner;
  const Node& op = rerunner.graph()[node];
  const Config& config = rerunner.graph().model().config;
  const auto [heads, groups, dim] = config.heads;
  std::vector<Projection*> fits;
  for (Index head = 0; head < heads; ++head) {
    fits.push_back(fit("head", head, Gain{node, 0, heads * dim, head * dim, (head + 1) * dim}));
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
    return std::pair(fit("expert", expert, Gain{.node = node, .input = 1, .expert = expert}),
                     double{weights[row][slot]});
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
