#include "conformance/replay/causes.hpp"

#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

constexpr Index screening_rows = 4;
constexpr Index confirming_rows = 64;

/// Each costs a replay of the layer for every fault, and the earliest findings matter most.
constexpr Index max_searches_across_gaps = 8;

// The keys and values that trying a fault may read, which take about 60 bytes each in the oracle.
constexpr Index affordable_history = Index{1} << 24;
/// For the first failing row, without which nothing can be tried.
constexpr Index longest_history = 4 * affordable_history;

/// Faults whose errors are within this factor of the best cannot be told from it across a gap.
constexpr double equally_good = 1.25;

/// With a gap and other roundings too, nearly anything passes: a cause must leave only a tenth of
/// the error. This is the ratio of the squares.
constexpr double decisive = 100;

/// Across a gap the bounds are wide, so passing is not enough: the fault must also account for
/// most of what was wrong.
bool mends(const RowScore& before, const RowScore& after, bool across_gap) {
  if (after.fails()) return false;
  return !across_gap || before.flaw != RowScore::Flaw::none ||
         after.tally.flips < before.tally.flips ||
         2 * after.tally.squared_error < before.tally.squared_error;
}

Index values_per_token(const oracle::Attention& op) { return 2 * op.heads.groups * op.heads.dim; }

/// Some faults make sparse attention read its whole history, so its late rows are left out. Those
/// up to the first failing one always stay.
Positions early_enough(const oracle::Recipe& recipe, Positions rows, Index first_failing) {
  const auto* op = std::get_if<oracle::Attention>(&recipe.op);
  if (op == nullptr || !op->region) return rows;
  const Index affordable = affordable_history / values_per_token(*op);
  std::erase_if(rows, [&](Index row) { return row > std::max(affordable, first_failing); });
  return rows;
}

bool reads_too_much(const Graph& graph, NodeId node, const Variant& fault, Index row) {
  if (!std::holds_alternative<oracle::Attention>(graph[node].recipe.op)) return false;
  const std::optional<oracle::Recipe> edited = fault.recipe_for(graph, node);
  const auto* op = edited ? std::get_if<oracle::Attention>(&edited->op) : nullptr;
  return op != nullptr && !op->region && !op->window &&
         row * values_per_token(*op) > longest_history;
}

Variant together(const std::vector<const Variant*>& variants) {
  Variant all{{}, [=](oracle::Recipe& recipe, const Site& site) {
                bool is_changed = false;
                for (const Variant* variant : variants) is_changed |= variant->apply(recipe, site);
                return is_changed;
              }};
  for (const Variant* variant : variants)
    std::ranges::copy(variant->taps, std::back_inserter(all.taps));
  return all;
}

}  // namespace

CauseFinder::Memory CauseFinder::memory() const {
  Memory memory{.searches_across_gaps = searches_across_gaps_};
  for (const Suspect& each : named_before_) memory.named.emplace_back(each.fault, each.variant);
  for (const Suspect& each : established_)
    memory.established.emplace_back(each.fault, each.variant);
  return memory;
}

void CauseFinder::recall(const Memory& memory) {
  for (const auto& [fault, variant] : memory.named) named_before_.push_back({fault, variant});
  for (const auto& [fault, variant] : memory.established) established_.push_back({fault, variant});
  searches_across_gaps_ = memory.searches_across_gaps;
}

Variant CauseFinder::on_background(const Suspect& suspect, const std::vector<Suspect>& background) {
  std::vector<const Variant*> variants;
  if (suspect.variant != nullptr) variants.push_back(suspect.variant);
  for (const Suspect& other : background) {
    if (other.fault != suspect.fault) variants.push_back(other.variant);
  }
  return together(variants);
}

CauseFinder::Witnesses CauseFinder::witnesses_among(NodeId node, const Positions& failing) const {
  const Evidence& evidence = replay_.evidence();
  const Positions direct = evidence.rows_with_inputs(node, failing);
  if (!direct.empty())
    return {early_enough(evidence.graph()[node].recipe, direct, direct.front()), false};

  // A row that has come unobserved through closed layers would carry the fault from there too.
  Positions rows = failing;
  for (const auto& [gap, positions] : evidence.gaps_before(node, failing)) {
    const bool is_closed =
        !replay_.is_open_to_scenarios(gap) && evidence.graph()[gap].id.tap == Tap::out;
    if (is_closed) rows = without(rows, positions);
  }
  return {rows, true};
}

std::vector<CauseFinder::Suspect> CauseFinder::confirm(const std::vector<Suspect>& suspects,
                                                       NodeId node, const Judgement& failure,
                                                       const Witnesses& witnesses,
                                                       oracle::Tolerance tolerance,
                                                       const std::vector<Suspect>& background) {
  const Evidence& evidence = replay_.evidence();
  const bool across_gap = witnesses.across_gap;
  const Positions few = sample(witnesses.rows, screening_rows);
  const Positions failing = united(few, sample(witnesses.rows, confirming_rows));
  const Positions others = across_gap
                               ? evidence.checkable(node)
                               : early_enough(evidence.graph()[node].recipe,
                                              evidence.rows_with_inputs(node), failing.front());
  const Positions rows = united(failing, sample(others, confirming_rows / 2));
  const Demand gaps = evidence.gaps_before(node, failing);

  const auto rows_left = [&](const Judgement& after, const Positions& among) {
    return std::ranges::count_if(
        among, [&](Index p) { return !mends(failure.rows.at(p), after.rows.at(p), across_gap); });
  };

  const auto reduces_error = [&](const Judgement& after, const Positions& among, double times) {
    return times * after.total(among).squared_error <= failure.total(among).squared_error;
  };

  // On top of other faults, a new one must account for most of what they leave.
  std::optional<double> background_error;
  const auto adds_to_background = [&](const Suspect& suspect, const Judgement& after) {
    if (background.empty() || std::ranges::count(background, suspect.fault, &Suspect::fault) > 0)
      return true;
    if (!background_error) {
      const Variant alone = on_background({}, background);
      background_error = judge(replay_, node, failing, {&alone}).total().squared_error;
    }
    return 2 * after.total(failing).squared_error < *background_error;
  };

  const auto fits = [&](Suspect& suspect) {
    const Variant supposed = on_background(suspect, background);
    const Scenario scenario{&supposed, tolerance};
    const bool is_strict = tolerance == oracle::Tolerance::conformant;
    const Judgement screened = compare(replay_, node, few, scenario);
    if (2 * rows_left(screened, few) > std::ssize(few)) return false;
    if (across_gap && !is_strict && !reduces_error(screened, few, decisive)) return false;

    // Across a gap, some failing rows may be flips that the search gave up on.
    const Judgement after = judge(replay_, node, rows, scenario);
    if (!adds_to_background(suspect, after)) return false;
    const Index unmended = rows_left(after, failing);
    suspect.rows_left = std::ssize(after.failing);
    suspect.error = across_gap ? after.total().squared_error : 0;
    if (across_gap) {
      return 4 * std::max(unmended, suspect.rows_left) <= std::ssize(failing) &&
             (is_strict || reduces_error(after, failing, decisive));
    }
    // Wider room, or ties in a coarse quantiser, let a few values pass by chance.
    return unmended == 0 &&
           reduces_error(after, failing, is_strict && suspect.rows_left == 0 ? 1 : 4);
  };

  std::vector<Suspect> confirmed;
  for (Suspect suspect : suspects) {
    try {
      if (replay_.is_touched(node, gaps, *suspect.variant) && fits(suspect))
        confirmed.push_back(suspect);
    } catch (const MissingWeight&) {
      continue;  // the fault reads a weight that the model does not, and that was not given
    }
  }
  return confirmed;
}

std::vector<CauseFinder::Suspect> CauseFinder::established_at(NodeId node,
                                                              const Witnesses& witnesses) const {
  const Demand gaps = replay_.evidence().gaps_before(node, witnesses.rows);
  std::vector<Suspect> result = established_;
  std::erase_if(
      result, [&](const Suspect& each) { return !replay_.is_touched(node, gaps, *each.variant); });
  return result;
}

CauseFinder::Explanation CauseFinder::explain(NodeId node, const Judgement& failure,
                                              oracle::Tolerance tolerance) {
  const Witnesses witnesses = witnesses_among(node, failure.failing);
  if (witnesses.rows.empty()) return {};
  const bool is_strict = tolerance == oracle::Tolerance::conformant;
  const auto is_too_costly = [&](const Suspect& each) {
    return reads_too_much(replay_.evidence().graph(), node, *each.variant, witnesses.rows.front());
  };
  std::vector<Suspect> background;
  if (is_strict) background = established_at(node, witnesses);
  std::erase_if(background, is_too_costly);

  const auto search = [&](std::vector<Suspect> suspects) -> Explanation {
    std::erase_if(suspects, is_too_costly);
    std::erase_if(suspects, [&](const Suspect& each) {
      return !is_strict && each.fault->verdict != Verdict::wrong;
    });
    Explanation found = rank(confirm(suspects, node, failure, witnesses, tolerance));
    if (!found.causes.empty() || background.empty()) return found;

    // An op can have several faults at once. Those already seen elsewhere are taken as given.
    std::vector<Suspect> confirmed =
        confirm(suspects, node, failure, witnesses, tolerance, background);
    const auto is_new = [&](const Suspect& each) {
      return std::ranges::count(background, each.fault, &Suspect::fault) == 0;
    };
    if (!std::ranges::all_of(confirmed, is_new)) std::erase_if(confirmed, is_new);
    found = rank(confirmed, background);
    if (found.causes.empty()) return {};
    if (!is_new(confirmed.front())) found.causes.resize(1);
    for (const Suspect& other : background) {
      if (other.fault != found.causes.front()) found.on_top_of.push_back(other.fault);
    }
    // The gravest of them is the one to mend first.
    for (const Fault*& other : found.on_top_of) {
      if (other->verdict > found.causes.front()->verdict)
        found.causes = {std::exchange(other, found.causes.front())};
    }
    return found;
  };

  Explanation found = search(named_before_);
  if (!found.causes.empty()) return found;
  if (witnesses.across_gap && is_strict) ++searches_across_gaps_;
  if (witnesses.across_gap && searches_across_gaps_ > max_searches_across_gaps) return {};
  std::vector<Suspect> everyone;
  for (const Fault& fault : catalogue()) {
    for (const Variant& variant : fault.variants) everyone.push_back({&fault, &variant});
  }
  found = search(everyone);
  for (const Suspect& each : everyone) {
    if (found.causes.empty() && is_too_costly(each)) found.untried.push_back(each.fault);
  }
  return found;
}

CauseFinder::Explanation CauseFinder::rank(std::vector<Suspect> confirmed,
                                           const std::vector<Suspect>& background) {
  if (confirmed.empty()) return {};
  const Suspect best = std::ranges::min(confirmed, {}, [](const Suspect& suspect) {
    return std::pair(suspect.rows_left, suspect.error);
  });
  std::erase_if(confirmed, [&](const Suspect& suspect) {
    return suspect.rows_left > best.rows_left || suspect.error > equally_good * best.error;
  });
  // The mildest explanation decides the verdict. Then a fault in its usual form comes first.
  std::ranges::stable_sort(confirmed, {}, [](const Suspect& suspect) {
    const bool is_unusual = suspect.variant != &suspect.fault->variants.front();
    return std::tuple(suspect.fault->verdict, is_unusual, suspect.error);
  });

  if (std::ranges::count(established_, confirmed.front().fault, &Suspect::fault) == 0) {
    established_.push_back(confirmed.front());
  }
  std::vector<const Fault*> faults;
  for (const Suspect& suspect : confirmed) {
    if (std::ranges::count(faults, suspect.fault) > 0) continue;
    faults.push_back(suspect.fault);
    if (std::ranges::count(named_before_, suspect.variant, &Suspect::variant) == 0) {
      named_before_.push_back(suspect);
    }
  }
  return {.causes = faults, .supposed = on_background(confirmed.front(), background)};
}

}  // namespace step5
