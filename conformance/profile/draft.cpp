#include "conformance/profile/draft.hpp"

#include "conformance/profile/guesses.hpp"
#include "conformance/replay/judge.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

constexpr Index drafted_rows = 12;
constexpr Index max_steps = 4;  // declarations that one tap may need together

/// A guess that leaves the tap failing is followed up if it removes this much of the squared error.
constexpr double progress = 0.1;

struct Fit {
  bool passes = false;
  double error = HUGE_VAL;
  bool is_loose = false;  ///< the bounds are wide: across a gap, or in attention

  /// Under tight bounds any two passes are equal. Under wide ones, half the error is better.
  bool beats(const Fit& other) const {
    if (passes != other.passes) return passes;
    return passes ? is_loose && 2 * error < other.error : error < (1 - progress) * other.error;
  }
};

class Drafter {
 public:
  Drafter(const Model& model, const Trace& trace, Profile start)
      : model_(model),
        trace_(trace),
        graph_(model, std::ssize(trace.tokens())),
        evidence_(graph_, trace),
        profile_(std::move(start)) {}

  /// One layer of each kind stands for the others.
  Profile draft(const Demand& targets) {
    std::set<std::tuple<Tap, bool, bool, bool>> seen;
    for (const auto& [node, rows] : targets) {
      const auto [layer, tap] = graph_[node].id;
      const Positions near = sample(within_one_layer(node, rows), drafted_rows);
      const Index index = std::clamp<Index>(layer, 0, std::ssize(model_.layers) - 1);
      const LayerConfig& kind = model_.config.layers[index];
      const bool is_fp8 = model_.layers[index].experts.gate.is_fp8();
      if (!near.empty() && seen.emplace(tap, kind.full_attention, kind.moe, is_fp8).second) {
        explain(node, near);
      }
    }
    return profile_;
  }

 private:
  Positions within_one_layer(NodeId node, Positions rows) const {
    std::erase_if(rows, [&](Index position) {
      const Demand gaps = evidence_.gaps_before(node, {position});
      return std::ranges::any_of(gaps, [&](const auto& gap) {
        const TapId id = graph_[gap.first].id;
        return id.layer < graph_[node].id.layer && id.tap != Tap::embed;
      });
    });
    return rows;
  }

  Fit fit_of(const Profile& profile, NodeId node, const Positions& rows) const {
    const Graph graph = profile.graph(model_, graph_.tokens());
    const Evidence evidence(graph, trace_);
    Replay replay(evidence, {{node, rows}});
    replay.advance_to(node);
    try {
      const Judgement judgement = judge(replay, node, rows, {});
      return {
          judgement.failing.empty(), judgement.total().squared_error,
          graph[node].id.tap == Tap::attn_heads || evidence.rows_with_inputs(node, rows) != rows};
    } catch (const MissingWeight&) {
      return {};  // the guess led to an expert that the port never used
    }
  }

  /// A tap that is stored narrower than its type stands for an interval, so declaring a type that
  /// the trace cannot show would only loosen the check.
  bool outruns_trace(const Profile& guess) const {
    return std::ranges::any_of(trace_.taps(), [&](const auto& entry) {
      const auto& [id, tap] = entry;
      const oracle::Format specified = oracle::format_of(type_of(id.tap));
      const auto digits_in = [&, kind = id.tap](const Profile& profile) {
        if (profile.tap_types.contains(kind)) return profile.tap_types.at(kind).digits;
        return (specified == oracle::bf16 && kind != Tap::embed ? profile.activations : specified)
            .digits;
      };
      const int stored = oracle::format_of(tap.storage(tap.positions().front())).digits;
      return digits_in(guess) > std::max(stored, digits_in(profile_));
    });
  }

  bool keeps_what_passed(const Profile& profile) const {
    return std::ranges::all_of(
        passed_, [&](const auto& tap) { return fit_of(profile, tap.first, tap.second).passes; });
  }

  std::optional<std::pair<Profile, Fit>> best_guess(const std::vector<Profile>& guesses,
                                                    NodeId node, const Positions& rows,
                                                    const Fit& so_far) const {
    std::vector<std::pair<Profile, Fit>> tried;
    for (const Profile& guess : guesses) {
      const Index rotated = guess.keys.hadamard;
      if (outruns_trace(guess) || (rotated > 0 && model_.config.heads.dim % rotated != 0)) continue;
      const Fit fit = fit_of(guess, node, rows);
      if (fit.passes && !fit.is_loose && keeps_what_passed(guess)) return {{guess, fit}};
      if (fit.beats(so_far)) tried.emplace_back(guess, fit);
    }
    while (!tried.empty()) {
      auto best = tried.begin();
      for (auto each = best; each != tried.end(); ++each) {
        if (each->second.beats(best->second)) best = each;
      }
      if (keeps_what_passed(best->first)) return *best;
      tried.erase(best);
    }
    return std::nullopt;
  }

  /// An all-reduce only widens bounds, so it is the last resort.
  static std::vector<Profile> with_all_reduce(const Profile& profile) {
    std::vector<Profile> guesses;
    for (const oracle::Format format : {oracle::f16, oracle::bf16}) {
      for (const Index ranks : {2, 4, 8})
        guesses.emplace_back(profile).all_reduce = {format, ranks};
    }
    return guesses;
  }

  void explain(NodeId node, const Positions& rows) {
    std::set<Tap> suspects{graph_[node].id.tap};
    for (const auto& gap : evidence_.gaps_before(node, rows))
      suspects.insert(graph_[gap.first].id.tap);

    std::pair best(profile_, fit_of(profile_, node, rows));
    for (Index step = 0; step < max_steps && !best.second.passes; ++step) {
      auto next =
          best_guess(profile_guesses(best.first, suspects, settled_), node, rows, best.second);
      if (!next || !next->second.passes) {
        const auto reduced = best_guess(with_all_reduce(best.first), node, rows, best.second);
        if (reduced && reduced->second.passes) next = reduced;
      }
      if (!next) break;
      best = *next;
    }
    if (!best.second.passes) return;
    profile_ = best.first;
    passed_[node] = rows;
    if (suspects.size() == 1) settled_.insert(graph_[node].id.tap);
  }

  const Model& model_;
  const Trace& trace_;
  Graph graph_;
  Evidence evidence_;
  Profile profile_;
  Demand passed_;
  std::set<Tap> settled_;
};

}  // namespace

Profile draft_from_rows(const Model& model, const Trace& trace, const Demand& targets,
                        Profile start) {
  return Drafter(model, trace, std::move(start)).draft(targets);
}

}  // namespace step5
