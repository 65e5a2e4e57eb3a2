#include "golden/import/assembly.hpp"

#include <algorithm>
#include <numeric>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5::dumps {
namespace {

/// Whether the axes are [rows…, row…], [rows · heads, head] or flat. Others are likely transposed.
bool ends_in_rows(Shape shape, Index row_width, Index last_axis) {
  std::erase(shape, 1);
  Index inner = 1;
  for (auto axis = shape.rbegin(); axis != shape.rend() && inner < row_width; ++axis)
    inner *= *axis;
  return inner == row_width || shape.size() == 1 || (shape.size() == 2 && shape[1] == last_axis);
}

bool is_rounded_to_16_bits(const Block& block) {
  return size_of(block.type) <= 2 ||
         std::ranges::all_of(block.floats(), [](float x) { return bf(x) == x; });
}

/// An all-reduce gives the type that it is given. From FP32, the engine rounds as the model does.
DType usual_sum_type(DType parts, Tap tap) {
  return parts == DType::bf16 || parts == DType::f16 ? parts : sum_type_of(tap);
}

}  // namespace

bool has_open_lists(Tap tap) { return tap == Tap::region_scores || tap == Tap::regions; }

DType sum_type_of(Tap tap) { return type_of(tap) == DType::bf16 ? DType::bf16 : DType::f32; }

void require_alike(const Block& a, const Block& b, bool same_shape, const std::string& a_name,
                   const std::string& b_name) {
  if (a.type == b.type && (!same_shape || (a.rows == b.rows && a.columns == b.columns))) return;
  throw InputError("{} gives {} rows of {} {}, expected {} like {} with {} rows of {} {}", b_name,
                   b.rows, b.lines * b.columns, name_of(b.type),
                   same_shape ? "a type and shape" : "a type", a_name, a.rows, a.lines * a.columns,
                   name_of(a.type));
}

Assembly::Share Assembly::share_of(const Source& source, Tap tap, Index slices,
                                   const TensorSpec& spec) const {
  const Shape row = row_shape(config_, tap, 0);
  Share share{.units = row[0], .unit_width = row.size() == 2 ? row[1] : 1};
  if (follows_slots(tap) && row.size() == 2) share = {.lines = row[0], .units = row[1]};
  const bool has_axes = spec.shape.size() > 1;
  if (has_open_lists(tap) && has_axes) share.unit_width = spec.columns();
  if (tap == Tap::region_scores && !has_axes) {
    throw InputError(
        "{} has no shape, expected one since a row of region_scores has no fixed width",
        source.origin);
  }
  const Index padded = spec.columns() * slices;  // engines pad the vocabulary
  if (tap == Tap::logits && padded > share.units && padded < 2 * share.units) share.units = padded;

  const bool by_group =
      tap == Tap::k_proj || tap == Tap::v_proj || tap == Tap::k_rope || has_open_lists(tap);
  if (by_group && slices % share.units == 0) share.copies = slices / share.units;
  if (share.units * share.copies % slices != 0) {
    throw InputError("{} joins {} ranks, expected a number that divides the {} parts of {}",
                     source.origin, slices, share.units, name_of(tap));
  }
  share.units = share.units * share.copies / slices;
  return share;
}

Block Assembly::split(const Block& fused, const std::vector<Share>& shares) const {
  Index repeats = 1;
  if (rule_.interleaved) {
    repeats = 0;
    for (const Share& share : shares) repeats = std::gcd(repeats, share.units);
  }
  if (rule_.block) {
    const Index finest = shares.front().columns() / repeats;
    if (*rule_.block % finest != 0 || repeats % (*rule_.block / finest) != 0) {
      throw InputError("{}.block is {}, expected a multiple of {} that divides {}",
                       rule_.source.origin, *rule_.block, finest, shares.front().columns());
    }
    repeats /= *rule_.block / finest;
  }
  Index first = 0;
  std::size_t index = 0;
  for (; rule_.targets[index] != target_; ++index) first += shares[index].columns() / repeats;
  return columns_of(fused, repeats, first, shares[index].columns() / repeats);
}

Block Assembly::read(const Source& source, const Item& item, Index slices, Share& own) {
  Array array = dump_.read(source, item);
  const bool holds_ids = !is_float(type_of(target_.tap));
  if (holds_ids && is_float(array.spec.type)) {
    const std::vector<Index> ids = ids_of(array, item);
    const auto bytes = std::as_bytes(std::span(ids));
    array = {{"", DType::i64, array.spec.shape}, {bytes.begin(), bytes.end()}};
  } else if (!holds_ids && !is_float(array.spec.type)) {
    throw InputError("{}: is {}, expected floats; if these are their bits, give {} a dtype",
                     item.describe(), array.spec.describe(), source.origin);
  }

  std::vector<Share> shares;
  Block block{array.spec.type};
  for (const Target& target : rule_.targets) {
    shares.push_back(share_of(source, target.tap, target.is_copied ? 1 : slices, array.spec));
    if (target.is_copied) shares.back().copies = slices;
    if (target == target_) own = shares.back();
    block.columns += shares.back().columns();
    if (shares.back().lines != shares.front().lines ||
        (rule_.targets.size() > 1 && has_open_lists(target.tap))) {
      throw InputError("{}.to has {}, expected only taps that can share a row", source.origin,
                       name_of(target.tap));
    }
  }
  block.lines = own.lines;
  const Shape& shape = array.spec.shape;
  const Index width = block.lines * block.columns;
  if (width == 0) {  // scores before the first region is complete
    block.rows =
        std::accumulate(shape.begin(), shape.end() - 1, Index{1}, std::multiplies()) / own.units;
    if (block.rows <= limits::count) return block;
    throw InputError("{}: is {}, expected at most {} rows", item.describe(), array.spec.describe(),
                     limits::count);
  }
  const Index last_axis = own.unit_width > 1 ? own.unit_width : block.columns;
  if (array.spec.elements() % width != 0 ||
      (array.spec.elements() > 0 && !ends_in_rows(shape, width, last_axis))) {
    throw InputError(
        "{}: is {}, expected rows of {} values for {}{}; is it transposed, or from another model?",
        item.describe(), array.spec.describe(), width, source.origin,
        slices > 1 ? fmt::format(" on each of {} ranks", slices) : "");
  }
  block.rows = array.spec.elements() / width;
  block.bytes = std::move(array.bytes);
  return shares.size() == 1 ? block : split(block, shares);
}

Block Assembly::pass(const Source& source, const Ranks& items, std::optional<DType> round) {
  const RankMode mode = source.ranks;
  const Index ranks = std::ssize(items);
  Share own;
  std::vector<Block> blocks;
  for (Index rank = 0; rank < ranks; ++rank) {
    Block block = read(source, items[rank], mode == RankMode::join ? ranks : 1, own);
    if (rank > 0)
      require_alike(blocks.front(), block, mode != RankMode::rows, items[0].describe(),
                    items[rank].describe());
    if (rank % (mode == RankMode::same ? ranks : own.copies) == 0) {
      blocks.push_back(std::move(block));
    } else if (block != blocks.back()) {
      throw InputError("{}: has another {} than rank {}, expected a copy of it",
                       items[rank].describe(), name_of(target_.tap), rank - 1);
    }
  }

  Block whole;
  if (mode == RankMode::add) {
    added_rounded_parts_ |= ranks > 1 && std::ranges::all_of(blocks, is_rounded_to_16_bits);
    whole = sum_of(blocks, round.value_or(usual_sum_type(blocks.front().type, target_.tap)));
  } else {
    whole = mode == RankMode::join ? side_by_side(blocks) : stacked(blocks);
  }
  if (has_open_lists(target_.tap)) {
    whole.lines = config_.heads.groups;
    whole.columns /= whole.lines;
  }
  return whole;
}

Block Assembly::rows(const Source& source, const Steps& steps, std::optional<DType> round) {
  if ((source.ranks == RankMode::add || rule_.plus) && !is_float(type_of(target_.tap))) {
    throw InputError("{} adds {}, expected a tap of floats", source.origin, name_of(target_.tap));
  }
  std::vector<Block> blocks;
  for (const auto& [step, items] : steps) {
    blocks.push_back(pass(source, items, round));
    require_alike(blocks.front(), blocks.back(), false, steps.begin()->second[0].describe(),
                  items[0].describe());
  }
  return stacked(blocks);
}

}  // namespace step5::dumps
