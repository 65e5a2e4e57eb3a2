#include "conformance/profile/draft.hpp"

#include "conformance/profile/guesses.hpp"
#include "conformance/replay/judge.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

constexpr Index drafted_rows = 12;
/// Some choices show in a few rows only, which are sought among so many.
constexpr Index searched_rows = 1024;
constexpr Index max_steps = 4;  // declarations that one tap may need together

/// A guess that leaves the tap failing is followed up if it removes this much of the squared error.
constexpr double progress = 0.1;

struct Fit {
  bool passes = false;
  double error = HUGE_VAL;
  bool is_loose = false;  ///< the bounds are wide: across a gap, or in attention
  Positions failing;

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
        profile_(std::move(start)) {
    keep_entries_of(profile_);
    profile_.either = profile_.by_layer = {};
  }

  /// One layer of each kind stands for the others.
  Profile draft(const Demand& targets) {
    std::set<std::pair<Tap, Kind>> seen;
    for (const auto& [node, rows] : targets) {
      const auto [layer, tap] = graph_[node].id;
      const Positions near = sample(within_one_layer(node, rows), drafted_rows);
      if (near.empty() || !seen.emplace(tap, kind_of(layer)).second) continue;
      const Positions direct = sample(evidence_.rows_with_inputs(node, rows), searched_rows);
      const Positions failing =
          without(direct, near).empty() ? Positions() : fit_of(profile_, node, direct).failing;
      explain(node, united(near, sample(failing, drafted_rows / 2)));
    }
    merge_input_rules();
    return with_entries(profile_);
  }

 private:
  using Kind = std::tuple<bool, bool, std::string_view, std::string_view>;

  Kind kind_of(Index layer) const {
    if (model_.config.is_tower()) return {};
    const Index index = layer >= first_stage_layer
                            ? layer
                            : std::clamp<Index>(layer, 0, std::ssize(model_.layers) - 1);
    const LayerConfig& config = model_.config.layer(index);
    const LayerWeights& w = model_.layer(index);
    const auto format_of = [&](const ExpertStack& experts, const Weight& dense) {
      return weight_format(model_, config.moe ? experts : ExpertStack{dense});
    };
    return {config.full_attention, config.moe, format_of(w.experts.gate, w.mlp.gate),
            format_of(w.experts.down, w.mlp.down)};
  }

  /// The entries of `either` and `by_layer` are kept as text, so that they follow the rest.
  void keep_entries_of(const Profile& profile) {
    const OrderedJson json = OrderedJson::parse(profile_text(profile));
    for (const char* key : {"either", "by_layer"}) {
      for (const OrderedJson& entry : json.value(key, OrderedJson::array()))
        entries_[key].push_back(entry);
    }
  }

  Profile with_entries(Profile profile) const {
    if (entries_.empty()) return profile;
    OrderedJson json = OrderedJson::parse(profile_text(profile));
    json.update(entries_);
    const Profile parsed = parse_profile(json.dump(), "the draft");
    profile.either = parsed.either;
    profile.by_layer = parsed.by_layer;
    return profile;
  }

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
    const Profile whole = with_entries(profile);
    Fit fit = fit_of_one(whole, node, rows);
    for (const Profile& other : whole.either) {
      if (!fit.failing.empty()) fit.failing = fit_of_one(other, node, fit.failing).failing;
    }
    fit.passes = fit.failing.empty();
    return fit;
  }

  Fit fit_of_one(const Profile& profile, NodeId node, const Positions& rows) const {
    const Graph graph = profile.graph(model_, graph_.tokens());
    const Evidence evidence(graph, trace_);
    Replay replay(evidence, {{node, rows}});
    replay.advance_to(node);
    try {
      const Judgement judgement = judge(replay, node, rows, {});
      return {
          judgement.failing.empty(), judgement.total().squared_error,
          graph[node].id.tap == Tap::attn_heads || evidence.rows_with_inputs(node, rows) != rows,
          judgement.failing};
    } catch (const InputError&) {
      // The guess led to an expert that the port never used, or does not suit this checkpoint.
      return {.failing = rows};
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
    return is_for_entry_ || std::ranges::all_of(passed_, [&](const auto& tap) {
             return fit_of(profile, tap.first, tap.second).passes;
           });
  }

  std::optional<std::pair<Profile, Fit>> best_guess(const std::vector<Profile>& guesses,
                                                    NodeId node, const Positions& rows,
                                                    const Fit& so_far) const {
    std::vector<std::pair<Profile, Fit>> tried;
    for (const Profile& guess : guesses) {
      if (outruns_trace(guess)) continue;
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

  /// These only widen bounds, so they are the last resort.
  static std::vector<Profile> with_wider_bounds(const Profile& profile,
                                                const std::set<Tap>& suspects) {
    std::vector<Profile> guesses;
    for (const oracle::Format format : {oracle::f16, oracle::bf16}) {
      for (const Index ranks : {2, 4, 8})
        guesses.emplace_back(profile).all_reduce = {format, ranks};
    }
    if (suspects.contains(Tap::attn_heads)) {
      guesses.emplace_back(profile).attention_accumulator = oracle::f16;
      guesses.emplace_back(profile).attention_weights = oracle::e4m3;
    }
    return guesses;
  }

  /// Engines choose a quantised matmul's kernel by its weights, so that is tried first.
  std::vector<Profile> guesses_for(const Profile& profile, NodeId node,
                                   const std::set<Tap>& suspects) const {
    std::vector<Profile> guesses;
    std::set<std::string_view> formats;
    for (const Tap tap : suspects) {
      if (stage_of(tap) != stage_of(graph_[node].id.tap)) continue;
      const oracle::AnyOp& op = graph_[graph_.find({graph_[node].id.layer, tap})].recipe.op;
      const auto* experts = std::get_if<oracle::ops::ExpertLinear>(&op);
      const auto* product = std::get_if<oracle::ops::Linear>(&op);
      if (experts == nullptr && product == nullptr) continue;
      const ExpertStack weight = experts != nullptr ? experts->stack : ExpertStack{product->weight};
      const std::string_view format = weight_format(model_, weight);
      const Overlay* overlay = overlay_of(model_);
      const bool is_gguf =
          overlay != nullptr && !overlay->gguf_type(weight.values.spec.name).empty();
      if ((is_gguf || format == "NVFP4") && formats.insert(format).second)
        std::ranges::move(guesses_by_weights(profile, std::string(format)),
                          std::back_inserter(guesses));
    }
    std::ranges::move(profile_guesses(profile, suspects, settled_), std::back_inserter(guesses));
    return guesses;
  }

  std::pair<Profile, Fit> search(const Profile& start, NodeId node, const Positions& rows,
                                 const std::set<Tap>& suspects) const {
    std::pair best(start, fit_of(start, node, rows));
    for (Index step = 0; step < max_steps && !best.second.passes; ++step) {
      auto next = best_guess(guesses_for(best.first, node, suspects), node, rows, best.second);
      if (!next || !next->second.passes) {
        const auto wider =
            best_guess(with_wider_bounds(best.first, suspects), node, rows, best.second);
        if (wider && wider->second.passes) next = wider;
      }
      if (!next) break;
      best = *next;
    }
    return best;
  }

  /// What holds for these rows alone becomes an entry of `either`, and what holds for all rows but
  /// not in earlier layers an entry of `by_layer`. Says whether there is such a thing.
  bool add_entry(NodeId node, const Positions& rows, const std::set<Tap>& suspects) {
    is_for_entry_ = true;
    Profile base = profile_;
    Positions failing = fit_of(base, node, rows).failing;
    if (failing == rows) {
      const auto [first, fit] = search(
          base, node, {rows.begin(), rows.begin() + ceil_div(std::ssize(rows), 4)}, suspects);
      const Positions left = fit_of(first, node, rows).failing;
      if (fit.passes && !left.empty()) std::tie(base, failing) = std::pair(first, left);
    }
    auto [other, fit] = search(base, node, failing, suspects);
    is_for_entry_ = false;
    if (!fit.passes || std::ssize(failing) < 2 || !keeps_what_passed(base)) return false;

    const Index layer = graph_[node].id.layer;
    for (const Index each : layers_of(model_.config)) {
      if (failing == rows && kind_of(each) == kind_of(layer))
        other.layers.push_back(depth_of(model_.config, each));
    }
    profile_ = base;
    (failing == rows ? base.by_layer : base.either).push_back(other);
    keep_entries_of(base);
    return true;
  }

  /// A coding that was first met on one format of weights may turn out to be every product's.
  void merge_input_rules() {
    if (profile_.inputs_by_weights.empty() || profile_.product_inputs.empty()) return;
    Profile merged = profile_;
    merged.inputs_by_weights.clear();
    for (const Tap tap : product_groups().front().taps)
      merged.product_inputs.emplace(tap, profile_.inputs_by_weights.begin()->second);
    const auto is_shared = [&](const auto& rule) {
      return rule.second == merged.product_inputs.begin()->second;
    };
    if (std::ranges::all_of(merged.product_inputs, is_shared) &&
        std::ranges::all_of(profile_.inputs_by_weights, is_shared) && keeps_what_passed(merged)) {
      profile_ = merged;
    }
  }

  void explain(NodeId node, const Positions& rows) {
    std::set<Tap> suspects{graph_[node].id.tap};
    for (const auto& gap : evidence_.gaps_before(node, rows))
      suspects.insert(graph_[gap.first].id.tap);

    if (const auto [best, fit] = search(profile_, node, rows, suspects); fit.passes) {
      profile_ = best;
    } else if (suspects.size() > 1 || !add_entry(node, rows, suspects)) {
      return;
    }
    passed_[node] = rows;
    if (suspects.size() == 1) settled_.insert(graph_[node].id.tap);
  }

  const Model& model_;
  const Trace& trace_;
  Graph graph_;
  Evidence evidence_;
  Profile profile_;  // without its entries
  OrderedJson entries_ = OrderedJson::object();
  bool is_for_entry_ = false;  // which need not suit what has passed
  Demand passed_;
  std::set<Tap> settled_;
};

}  // namespace

Profile draft_from_rows(const Model& model, const Trace& trace, const Demand& targets,
                        Profile start) {
  return Drafter(model, trace, std::move(start)).draft(targets);
}

}  // namespace step5
