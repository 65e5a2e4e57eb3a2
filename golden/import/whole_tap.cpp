#include "golden/import/whole_tap.hpp"

#include <algorithm>

#include "golden/import/assembly.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/model/positions.hpp"

namespace step5::dumps {
namespace {

Block rows_of(Assembly& assembly, const Contribution& part) {
  const Rule& rule = *part.rule;
  Block block = assembly.rows(rule.source, part.steps, rule.source.round);
  if (!rule.plus) return block;
  const Block addend = assembly.rows(*rule.plus, part.plus, std::nullopt);
  if (addend.rows != block.rows || addend.columns != block.columns) {
    throw InputError("{} gives {} rows of {}, expected the {} of {} that they are added to",
                     rule.plus->origin, addend.rows, addend.columns, block.rows, block.columns);
  }
  return sum_of({block, addend}, rule.plus->round.value_or(sum_type_of(part.target.tap)));
}

/// Where the rule does not say, its rows go on from the `earlier` ones.
std::vector<Index> place_rows(Dump& dump, const Contribution& part, Index rows,
                              const std::vector<Index>& earlier, Index total) {
  using Kind = Placement::Kind;
  const Placement& placement = part.rule->placement;
  if (placement.kind == Kind::last) return position_range(total - rows, total);
  if (placement.kind == Kind::before_last) return position_range(total - 1 - rows, total - 1);
  if (placement.kind == Kind::first || placement.kind == Kind::unstated) {
    const Index first = placement.kind == Kind::first || earlier.empty() ? 0 : earlier.back() + 1;
    return position_range(first, first + rows);
  }
  std::vector<Index> positions = placement.kind == Kind::listed
                                     ? placement.list
                                     : joined_ids(dump, placement.source, part.positions);
  if (std::ssize(positions) == rows) return positions;
  throw InputError("{}.positions has {} entries, expected one for each of the {} rows",
                   part.rule->source.origin, positions.size(), rows);
}

/// `total` is the number of rows in a whole tap, and `most` also counts an incomplete summary.
void settle_positions(WholeTap& tap, const std::vector<Contribution>& parts, Index total,
                      Index most) {
  const std::string& origin = parts.front().rule->source.origin;
  const Index rows = std::ssize(tap.positions);
  const bool is_whole = rows == total || rows == most;
  const bool is_placed = std::ranges::any_of(parts, [](const Contribution& part) {
    return part.rule->placement.kind != Placement::Kind::unstated;
  });
  if (!is_placed && !is_whole && rows == 1 && parts.front().target.tap != Tap::summaries) {
    tap.positions = {total - 1};
  } else if (rows > most || (!is_placed && !is_whole)) {
    throw InputError(
        "{} gives {} rows of {}, expected {}{}; is a step or a rank missing or repeated?", origin,
        rows, tap.spec.name, total, rows < total ? ", or a key positions" : "");
  }
  std::set<Index> seen;
  for (const Index position : tap.positions) {
    if (position >= 0 && position < most && seen.insert(position).second) continue;
    throw InputError("{} puts a row of {} at position {}, expected each of 0 to {} at most once",
                     origin, tap.spec.name, position, most - 1);
  }
  if (is_whole && tap.positions == position_range(0, rows)) tap.positions.clear();
}

Shape stored_shape(const Config& config, Tap tap, const Block& block) {
  if (has_open_lists(tap)) return {block.rows, block.lines, block.columns};
  if (tap == Tap::logits) return {block.rows, block.columns};
  Shape shape = row_shape(config, tap, 0);
  shape.insert(shape.begin(), block.rows);
  return shape;
}

}  // namespace

WholeTap make_tap(Dump& dump, const Config& config, Index tokens, TapId id,
                  const std::vector<Contribution>& parts) {
  const Contribution& first = parts.front();
  WholeTap tap{{id.name()}};
  if (first.target.plain_region_ids) tap.spec.name = fmt::format("layers.{}.region_ids", id.layer);
  const Index total = row_count(config, id, tokens);

  std::vector<Block> blocks;
  for (const Contribution& part : parts) {
    const std::string& origin = part.rule->source.origin;
    if (part.target.plain_region_ids != first.target.plain_region_ids) {
      throw InputError("{} gives {} in another form, expected only regions or only region_ids",
                       origin, tap.spec.name);
    }
    Assembly assembly(dump, config, *part.rule, part.target);
    blocks.push_back(rows_of(assembly, part));
    require_alike(blocks.front(), blocks.back(), false, first.rule->source.origin, origin);
    tap.added_rounded_parts |= assembly.added_rounded_parts();
    std::ranges::copy(place_rows(dump, part, blocks.back().rows, tap.positions, total),
                      std::back_inserter(tap.positions));
  }
  settle_positions(tap, parts, total,
                   id.tap == Tap::summaries ? ceil_div(tokens, config.indexer.region) : total);

  Block block = stacked(blocks);
  tap.spec.type = block.type;
  tap.spec.shape = stored_shape(config, id.tap, block);
  tap.bytes = std::move(block.bytes);
  return tap;
}

}  // namespace step5::dumps
