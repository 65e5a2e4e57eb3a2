#include "conformance/report/pattern.hpp"

#include <fmt/format.h>

#include <set>

#include "conformance/faults/parameters.hpp"

namespace step5 {
namespace {

using Flaw = RowScore::Flaw;

Positions sorted(const std::set<Index>& set) { return {set.begin(), set.end()}; }

class Describer {
 public:
  Describer(const Evidence& evidence, Replay* replay, NodeId node, const Judgement& failure)
      : replay_(replay),
        evidence_(evidence),
        config_(evidence_.graph().model().config),
        id_(node),
        node_(evidence_.graph()[node]),
        failure_(failure),
        shape_(node_.row.shape) {}

  Finding describe() {
    finding_.id = node_.id;
    finding_.tap = evidence_.tap(id_)->name();
    finding_.positions = failure_.failing;
    finding_.relative_error = failure_.total(failure_.failing).relative_error();
    name_sources();
    const RowScore& first = failure_.rows.at(failure_.failing.front());
    finding_.expected = first.worst.expected;
    finding_.found = first.worst.found;
    finding_.bound = first.worst.bound;
    node_.recipe.is_choice() ? describe_choice(first) : describe_element(first);

    describe_positions();
    if (!node_.recipe.is_choice() && first.flaw != Flaw::not_finite) {
      describe_columns();
      describe_values();
    }
    return finding_;
  }

 private:
  template <class... Args>
  void note(fmt::format_string<Args...> text, Args&&... args) {
    finding_.pattern.push_back(fmt::format(text, std::forward<Args>(args)...));
  }

  void name_sources() {
    std::set<NodeId> sources;
    Demand computed = evidence_.gaps_before(id_, failure_.failing);
    computed[id_] = failure_.failing;
    for (const auto& [gap, rows] : computed) {
      for (const NodeId input : evidence_.graph()[gap].inputs) {
        if (input == tokens_node || evidence_.tap(input) != nullptr) sources.insert(input);
      }
    }
    for (const NodeId source : sources) {
      finding_.replayed_from.push_back(source == tokens_node
                                           ? (config_.is_tower() ? pixels_name : "tokens")
                                           : evidence_.tap(source)->name());
    }
  }

  void describe_element(const RowScore& row) {
    const Index column = row.worst.column;
    finding_.element =
        shape_.size() == 2 ? Shape{column / shape_[1], column % shape_[1]} : Shape{column};
    if (std::isnan(row.worst.expected) && replay_ == nullptr) {
      finding_.detail = fmt::format("element [{}]: expected a finite number, found {}",
                                    fmt::join(finding_.element, ", "), row.worst.found);
      return;
    }
    finding_.detail =
        fmt::format("element [{}]: expected {:.7g}{}, found {:.7g}",
                    fmt::join(finding_.element, ", "), row.worst.expected,
                    row.flaw == Flaw::not_finite ? "" : fmt::format(" ± {:.2g}", row.worst.bound),
                    row.worst.found);
  }

  void describe_choice(const RowScore& row) {
    if (node_.id.tap == Tap::regions && row.worst.column >= 0) {
      finding_.element = {row.worst.column};
      finding_.detail = fmt::format("group {}: ", row.worst.column);
    }
    finding_.detail += choice_detail(node_.id.tap, row, failure_.total());
  }

  void describe_positions() {
    const Positions all = failure_.positions();
    const Positions& failing = failure_.failing;
    const std::string_view unit = node_.id.tap == Tap::summaries ? "region" : "position";
    const auto start = std::ranges::find(all, failing.front());
    const Index later_rows = all.end() - start;
    const bool is_unbroken = std::equal(failing.begin(), failing.end(), start);

    if (all.size() == 1) return;
    if (failing.size() == all.size()) return note("at every {} checked", unit);
    if (failing.size() == 1) return note("at {} {} alone", unit, failing.front());
    if (std::ssize(failing) == later_rows && failing.front() > 1 && !config_.is_tower()) {
      note("at every {} from {} on, and none before: decode steps only, or only past that length",
           unit, failing.front());
    } else {
      note("at {} of {} {}s: {}", failing.size(), all.size(), unit, ranges_text(failing));
    }
    const auto* attention = std::get_if<oracle::ops::Attention>(&node_.recipe.op);
    if (attention != nullptr && attention->window && is_unbroken &&
        failing.back() - failing.front() < *attention->window && std::ssize(failing) < later_rows) {
      note("they lie within one window, as if the cached row of position {} were stale or wrong",
           failing.front());
    }
  }

  void describe_columns() {
    std::string_view part =
        shape_.front() == config_.heads.groups && !config_.is_tower() ? "group" : "head";
    if (node_.row.by_slot) {
      const TraceTap& ids = *evidence_.trace().find({node_.id.layer, Tap::router_ids});
      std::set<Index> experts;
      for (const Index position : failure_.failing) {
        const Rows slots = ids.read({position});
        for (const Index column : failure_.rows.at(position).outside) {
          experts.insert(static_cast<Index>(slots[0][column * shape_.front() / node_.row.width()]));
        }
      }
      const bool are_few = !experts.empty() && 2 * std::ssize(experts) <= config_.slots;
      if (are_few) note("only in expert {}", ranges_text(sorted(experts)));
      part = are_few ? "" : "slot";
    }
    std::ranges::copy(column_notes(shape_, failure_, part), std::back_inserter(finding_.pattern));
  }

  void describe_values() {
    const Tally tally = failure_.total(failure_.failing);
    if (is_unrelated(tally) && fits_transposed()) {
      note("the tap is stored transposed: its first axis must be the position");
    } else if (const std::string text =
                   values_note(type_of(node_.recipe.actual_output()), failure_);
               !text.empty()) {
      note("{}", text);
    } else if (tally.misses > 2 * tally.expected_misses) {
      note("{:.2g}% of the elements miss the correctly rounded value, where {:.2g}% might",
           100 * tally.misses / tally.elements, 100 * tally.expected_misses / tally.elements);
    }
  }

  /// The shape alone cannot show this when its axes divide one another.
  bool fits_transposed() {
    const Positions& all = evidence_.known(id_);
    if (replay_ == nullptr || all.size() < 2 || all != evidence_.checkable(id_) ||
        std::ssize(all) > replay_->block_rows(id_))
      return false;
    const oracle::Estimates expected = replay_->predict(id_, all, {});
    const Rows found = evidence_.tap(id_)->read(all);
    double error = 0;
    double size = 0;
    for (Index row = 0; row < found.size(); ++row) {
      for (Index column = 0; column < found.width(); ++column) {
        const double value = expected[row][column].value;
        error += oracle::square(found.values()[column * found.size() + row] - value);
        size += oracle::square(value);
      }
    }
    return 4 * error < size;
  }

  Replay* replay_;
  const Evidence& evidence_;
  const Config& config_;
  NodeId id_;
  const Node& node_;
  const Judgement& failure_;
  Shape shape_;
  Finding finding_;
};

}  // namespace

std::string choice_detail(Tap tap, const RowScore& row, const Tally& all) {
  const auto [contest, left_out, taken, margin] = row.worst;
  const bool of_regions = tap == Tap::regions;
  if (row.flaw == Flaw::invalid_choice) {
    if (!std::isnan(taken))
      return fmt::format("expected {} past regions, found {}", left_out, taken);
    return of_regions ? "the list is too long, names a future region, lacks the query's own, or "
                        "has a wrong token count"
                      : "an expert's id is out of range or repeated";
  }
  if (row.outside.empty()) {
    return fmt::format("{} close choices went the other way, where {:.1f} might", all.flips,
                       all.expected_flips);
  }
  return fmt::format("took {} {} over {}, whose score is {}", of_regions ? "region" : "expert",
                     taken, left_out,
                     margin == 0 ? "equal" : fmt::format("higher by {:.3g}", margin));
}

std::vector<std::string> column_notes(const Shape& row, const Judgement& failure,
                                      std::string_view part) {
  std::set<Index> parts;
  std::set<Index> columns;
  std::size_t elements = 0;
  for (const Index position : failure.failing) {
    for (const Index column : failure.rows.at(position).outside) {
      parts.insert(column / row.back());
      columns.insert(column % row.back());
      ++elements;
    }
  }
  if (elements == 0) return {};
  if (elements == 1) return {"in one element alone"};

  std::vector<std::string> notes;
  if (!part.empty() && row.size() == 2 && std::ssize(parts) < row[0] &&
      elements > 4 * parts.size()) {
    notes.push_back(fmt::format("only in {} {}", part, ranges_text(sorted(parts))));
  }
  const Index span = *columns.rbegin() - *columns.begin() + 1;
  const bool recur = elements > 4 * columns.size() && 4 * std::ssize(columns) < 3 * row.back();
  if (recur || (2 * span <= row.back() && elements > 8)) {
    notes.push_back(
        fmt::format("only in column {} of {}", ranges_text(sorted(columns)), row.back()));
  }
  return notes;
}

std::string values_note(DType type, const Judgement& failure) {
  const Tally tally = failure.total(failure.failing);
  if (const std::optional<double> factor = tally.constant_factor()) {
    if (tally.found_times_expected == 0) return "the values are zero";
    return fmt::format("the values are {:.4g} times the expected ones", *factor);
  }
  if (is_unrelated(tally))
    return "the values are unrelated to the expected ones: other weights, or another layout";
  const Flaw flaw = failure.rows.at(failure.failing.front()).flaw;
  if (flaw == Flaw::too_narrow)
    return "every value is a BF16 number, though the tap is FP32: a rounding was added";
  if (flaw != Flaw::too_wide) return "";
  return fmt::format(
      "the values are not {} numbers: a rounding was dropped, or another format was used",
      name_of(type));
}

std::string_view part_name(Tap tap) {
  switch (tap) {
    case Tap::attn_out:
    case Tap::vision_attn_scaled:
      return "attention output";
    case Tap::vision_mlp_scaled:
      return "MLP";
    case Tap::mlp_out:
      return "dense MLP";
    case Tap::routed_out:
      return "routed sum";
    case Tap::shared_out:
      return "shared expert";
    case Tap::ffn_out:
      return "MoE output";
    default:
      return short_name_of(tap);
  }
}

Measurement measurement_of(const ParameterFit& fit) {
  return {std::string(fit.parameter->name), {}, fit.expected, fit.found, fit.uncertainty};
}

bool is_unrelated(const Tally& tally) {
  const double squared_found =
      tally.squared_error - tally.squared_expected + 2 * tally.found_times_expected;
  return tally.elements >= 64 &&
         oracle::square(tally.found_times_expected) < 0.04 * squared_found * tally.squared_expected;
}

Finding describe(Replay& replay, NodeId node, const Judgement& failure) {
  return Describer(replay.evidence(), &replay, node, failure).describe();
}

Finding describe(const Evidence& evidence, NodeId node, const Judgement& failure) {
  return Describer(evidence, nullptr, node, failure).describe();
}

}  // namespace step5
