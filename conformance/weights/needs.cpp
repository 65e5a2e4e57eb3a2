#include "conformance/weights/needs.hpp"

#include "conformance/replay/replay.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

struct WeightsOf {
  using List = std::vector<Weight>;

  List operator()(const Embed& op) const { return {op.table}; }
  List operator()(const AddPositions& op) const { return {op.table}; }
  List operator()(const FinalNorm& op) const { return {op.norm.weight}; }
  List operator()(const NormRope& op) const { return {op.norm.weight}; }
  List operator()(const ScaledLinear& op) const { return {op.linear.weight}; }

  template <class AnOp>
  List operator()(const AnOp& op) const {
    List weights;
    if constexpr (requires { op.weight; }) weights.push_back(op.weight);
    if constexpr (requires { op.bias; }) weights.push_back(op.bias);
    return weights;
  }
};

class Surveyor {
 public:
  explicit Surveyor(const Evidence& evidence)
      : evidence_(evidence), graph_(evidence.graph()), overlay_(overlay_of(graph_.model())) {}

  WeightNeeds survey(const Demand& targets) {
    Demand work = evidence_.gaps_before(targets);
    for (const auto& [node, rows] : targets) work[node] = united(work[node], rows);

    for (const auto& [node, rows] : work) {
      for (const Weight& weight : weights_of(graph_[node].op))
        need(node, weight.spec.name, {}, rows);
      if (const auto* op = std::get_if<ExpertLinear>(&graph_[node].op)) {
        need_experts(node, op->stack.values.spec.name, rows);
      }
      inherit_blocks(node, rows);
    }
    for (const auto& [node, rows] : targets) {
      Positions left_out = shared(rows, blocked_[node]);
      if (left_out.empty()) continue;
      needs_.unchecked[node] = std::move(left_out);
      needs_.wanting[node] = lacks_.at(node);
    }
    return needs_;
  }

 private:
  bool is_at_hand(const std::string& tensor, std::optional<Index> expert) const {
    if (overlay_ == nullptr || overlay_->base() != nullptr) return true;
    return overlay_->supplies(tensor, expert.value_or(0));
  }

  void block(NodeId node, const Positions& rows, const std::string& lacking) {
    if (rows.empty()) return;
    blocked_[node] = united(blocked_[node], rows);
    lacks_.emplace(node, lacking);
  }

  void need(NodeId node, const std::string& tensor, std::optional<Index> expert,
            const Positions& rows) {
    const NeededWeight weight{tensor, expert, node, is_at_hand(tensor, expert)};
    if (listed_.insert(weight.name()).second) needs_.weights.push_back(weight);
    if (!weight.is_at_hand) block(node, rows, weight.name());
  }

  void need_experts(NodeId node, const std::string& stack, const Positions& rows) {
    const NodeId ids = graph_[node].inputs.back();
    const Positions undecided = without(shared(rows, blocked_[ids]), evidence_.known(ids));
    if (!undecided.empty() && !overlay_->supplies_every_expert(stack)) {
      needs_.weights.push_back({stack, {}, node, false});
    }
    std::map<Index, Positions> users;
    learn_choices(ids, without(rows, undecided));
    for (const Index position : without(rows, undecided)) {
      for (const Index expert : choices_.at({ids, position})) users[expert].push_back(position);
    }
    for (const auto& [expert, positions] : users) need(node, stack, expert, positions);
  }

  void learn_choices(NodeId ids, Positions rows) {
    std::erase_if(rows, [&](Index position) { return choices_.contains({ids, position}); });
    for (const Index position : shared(rows, evidence_.known(ids))) {
      const Rows row = evidence_.tap(ids)->read({position});
      const auto valid = oracle::read_choice(graph_[ids].recipe, position, row[0]);
      choices_[{ids, position}] = valid ? valid->front() : oracle::Chosen();
    }
    const Positions hidden = without(rows, evidence_.known(ids));
    if (hidden.empty()) return;
    Replay replay(evidence_, {{ids, hidden}});
    replay.advance_to(ids);
    for (const Positions& some : in_blocks(hidden, replay.block_rows(ids))) {
      const auto contests = replay.contests(ids, some, {});
      for (Index row = 0; row < std::ssize(some); ++row) {
        const oracle::Contest& contest = contests[row].front();
        oracle::Chosen& experts = choices_[{ids, some[row]}];
        const std::vector<double> doubts = contest.doubts();
        for (Index id = 0; id < std::ssize(doubts); ++id) {
          if (doubts[id] > 0) experts.push_back(id);
        }
        experts = united(experts, contest.winners());
      }
    }
  }

  void inherit_blocks(NodeId node, const Positions& rows) {
    for (Index i = 0; i < std::ssize(graph_[node].inputs); ++i) {
      const NodeId input = graph_[node].inputs[i];
      if (input == tokens_node) continue;
      const Positions absent = without(blocked_[input], evidence_.known(input));
      if (absent.empty()) continue;
      Positions dependent = rows;
      std::erase_if(dependent, [&](Index position) {
        return std::ranges::none_of(
            rows_needed(graph_[node].recipe, i, {position}),
            [&](Index row) { return std::ranges::binary_search(absent, row); });
      });
      block(node, dependent, lacks_.at(input));
    }
  }

  const Evidence& evidence_;
  const Graph& graph_;
  const Overlay* overlay_;
  WeightNeeds needs_;
  std::set<std::string> listed_;
  Demand blocked_;
  std::map<NodeId, std::string> lacks_;
  std::map<std::pair<NodeId, Index>, oracle::Chosen> choices_;
};

}  // namespace

std::string NeededWeight::name() const {
  return expert ? expert_tensor_name(tensor, *expert) : tensor;
}

WeightNeeds weight_needs(const Evidence& evidence, const Demand& targets) {
  return Surveyor(evidence).survey(targets);
}

std::vector<Weight> weights_of(const Op& op) { return std::visit(WeightsOf{}, op); }

}  // namespace step5
