#include "conformance/noise/port_rows.hpp"

#include "conformance/oracle/choice.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5::noise {
namespace {

constexpr Index surveyed_rows = 8;

/// 0 for a row that is not finite.
std::int8_t digits_in(std::span<const float> row) {
  std::uint32_t any_bits = 1U << 23;
  std::uint32_t largest = 0;
  for (const float x : row) {
    any_bits |= bits_of(x);
    largest = std::max(largest, bits_of(x) & 0x7FFFFFFF);
  }
  return static_cast<std::int8_t>(is_finite(float_from(largest)) ? 24 - std::countr_zero(any_bits)
                                                                 : 0);
}

}  // namespace

const PortRows::Survey& PortRows::survey(NodeId node) {
  const auto [entry, is_new] = surveys_.try_emplace(node);
  Survey& survey = entry->second;
  const Positions& known = evidence_.known(node);
  if (!is_new || known.empty()) return survey;

  const TraceTap& tap = *evidence_.tap(node);
  const oracle::Recipe& recipe = evidence_.graph()[node].recipe;
  const std::vector<Positions> blocks = in_blocks(known, surveyed_rows);
  std::vector<std::int8_t> digits(known.size());
  parallel_for(std::ssize(blocks), [&](Index block) {
    const Rows rows = tap.read(blocks[block]);
    for (Index row = 0; row < rows.size(); ++row) {
      const bool is_invalid =
          recipe.is_choice() && !read_choice(recipe, rows.position(row), rows[row]);
      digits[block * surveyed_rows + row] = is_invalid ? std::int8_t{0} : digits_in(rows[row]);
    }
  });
  oracle::Format narrowest = recipe.actual_output();
  for (std::size_t row = 0; row < known.size(); ++row) {
    const oracle::Format stored = oracle::format_of(tap.storage(known[row]));
    if (stored.digits < narrowest.digits) survey.storage = rounding_of(narrowest = stored);
    if (digits[row] == 0) continue;
    survey.usable.push_back(known[row]);
    survey.digits.push_back(digits[row]);
  }
  return survey;
}

int PortRows::digits(NodeId node, Index position) {
  const Survey& found = survey(node);
  return found.digits[std::ranges::lower_bound(found.usable, position) - found.usable.begin()];
}

fp32::Rounding PortRows::storage(NodeId node) { return survey(node).storage; }

Value PortRows::rows(NodeId node, const Positions& positions) {
  const Graph& graph = evidence_.graph();
  const oracle::Recipe& recipe = graph[node].recipe;
  if (std::holds_alternative<oracle::ops::TopExperts>(recipe.op))
    return Workbench::keep(evidence_.tap(node)->read(positions));
  const auto* regions = std::get_if<oracle::ops::SelectRegions>(&recipe.op);
  const Index width = regions != nullptr ? oracle::choice_width(recipe) : graph[node].row.width();
  const auto fill = [&](const Positions& some, std::span<float> values) {
    const Rows stored = evidence_.tap(node)->read(some);
    if (regions == nullptr) {
      std::ranges::copy(stored.values(), values.begin());
      return;
    }
    std::ranges::fill(values, 0.0F);
    const Index groups = regions->indexer.heads.groups;
    for (Index line = 0; line < stored.size() * groups; ++line) {
      for (const float id : part(stored.values(), line, stored.width() / groups)) {
        if (id >= 0) part(values, line, regions->regions)[static_cast<Index>(id)] = 1;
      }
    }
  };
  Value& held = held_[node];
  const Positions missing = without(positions, held.positions);
  if (!missing.empty()) held.merge(bench_.upload(missing, width, fill));
  return held.select(positions);
}

Value PortRows::inputs(NodeId node, const Positions& positions, std::uint32_t key) {
  Value stored = rows(node, positions);
  const oracle::Recipe& recipe = evidence_.graph()[node].recipe;
  if (key == 0 || stored.size() == 0 || storage(node).is_none() || recipe.is_choice())
    return stored;
  Value blurred = bench_.blank(positions, stored.width);
  bench_.run(fp32::Settle{bench_.parts(stored, stored.width),
                          blurred.data(),
                          {key},
                          rounding_of(recipe.actual_output()),
                          storage(node)},
             stored.size());
  return blurred;
}

}  // namespace step5::noise
