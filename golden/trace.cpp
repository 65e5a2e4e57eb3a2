#include "golden/trace.hpp"

#include "golden/regions.hpp"
#include "golden/trace_layout.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/spelling.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/model/inputs.hpp"

namespace step5 {
namespace {

/// Each search reads the names of all taps, so a trace of many strangers gets only a few.
constexpr std::size_t spelling_hints = 100;

std::string unknown_tap_warning(const TraceTensor& stored, const std::vector<TapId>& taps,
                                bool with_hint) {
  std::string warning = fmt::format("{} is not a tap{} and was not checked", stored.origin(),
                                    stored.id ? " of this model (is it another model's?)" : "");
  if (!with_hint) return warning;
  std::vector<std::string> names(taps.size());
  std::ranges::transform(taps, names.begin(), &TapId::name);
  return warning + "; the nearest valid name is " +
         nearest_spelling(stored.tensor->spec.name, names);
}

std::vector<Token> tokens_in(const TraceFiles& files, const Config& config) {
  if (config.is_tower() == files.has_tile()) {
    return config.is_tower() ? patch_numbers(config)
                             : checked_tokens(config, files.tokens(), files.path().string());
  }
  throw InputError("{}: is a trace of the {}, expected one of the {}", files.path().string(),
                   config.is_tower() ? "text model" : "vision tower",
                   config.is_tower() ? "vision tower" : "text model");
}

}  // namespace

TraceTap::TraceTap(const Config& config, TapId id, Index tokens)
    : config_(config), id_(id), tokens_(tokens), width_(row_width(config, id.tap, tokens)) {}

void TraceTap::add(const TraceTensor& stored) {
  const TensorSpec& spec = stored.tensor->spec;
  spec.require_readable(stored.origin());

  const bool holds_ids = type_of(id_.tap) == DType::i32;
  if (holds_ids == is_float(spec.type)) {
    throw InputError("{} is {}, expected {} type", stored.origin(), spec.describe(),
                     holds_ids ? "an integer" : "a float");
  }
  const TapLayout layout = layout_of(stored, config_, tokens_);
  const Index complete_rows = row_count(config_, id_, tokens_);
  name_ = spec.name;
  const Index earlier = std::ssize(positions_);

  for (Index i = 0; i < std::ssize(layout.positions); ++i) {
    const Index position = layout.positions[i];
    if (position >= complete_rows) continue;  // an incomplete summary, or a row of drafts
    const StoredRow row{stored.tensor->data + i * layout.width * size_of(spec.type), spec.type,
                        layout.width, stored.plain_region_ids};
    check_row(stored, row, position);
    if (!insert(position, row)) {
      throw InputError("{} has position {} a second time, expected each tap and position once",
                       stored.origin(), position);
    }
    positions_.push_back(position);
  }
  // A port may write a file for each token, so only the rows that are out of order are moved.
  const auto added = positions_.begin() + earlier;
  if (added == positions_.end()) return;
  std::sort(added, positions_.end());
  std::inplace_merge(std::lower_bound(positions_.begin(), added, *added), added, positions_.end());
}

bool TraceTap::insert(Index position, const StoredRow& row) {
  const auto next = runs_.upper_bound(position);
  if (next != runs_.begin()) {
    auto& [start, run] = *std::prev(next);
    if (position < start + run.rows) return false;
    const StoredRow& first = run.first;
    if (position == start + run.rows && row.type == first.type && row.width == first.width &&
        row.plain_region_ids == first.plain_region_ids &&
        row.data == first.data + run.rows * row.width * size_of(row.type)) {
      ++run.rows;
      return true;
    }
  }
  runs_.emplace_hint(next, position, Run{row, 1});
  return true;
}

TraceTap::StoredRow TraceTap::row_at(Index position) const {
  const auto next = runs_.upper_bound(position);
  if (next != runs_.begin()) {
    const auto& [start, run] = *std::prev(next);
    StoredRow row = run.first;
    if (position < start + run.rows) {
      row.data += (position - start) * row.width * size_of(row.type);
      return row;
    }
  }
  throw std::out_of_range("no such row");
}

void TraceTap::check_row(const TraceTensor& stored, const StoredRow& row, Index position) const {
  if (id_.tap == Tap::region_scores &&
      row.width / config_.heads.groups < position / config_.indexer.region) {
    throw InputError("{} has {} scores for each group, expected {} at position {}", stored.origin(),
                     row.width / config_.heads.groups, position / config_.indexer.region, position);
  }
  if (id_.tap == Tap::regions && !row.plain_region_ids && runs_.empty()) {
    const Index largest = std::ranges::max(read_ids(row));
    if (largest < 0 || largest > region_id_mask) return;
    throw InputError(
        "{} holds plain ids, expected region | visible_tokens << 24 or the name "
        "region_ids",
        stored.origin());
  }
}

std::vector<Index> TraceTap::read_ids(const StoredRow& row) const {
  std::vector<Index> ids(row.width);
  const Index valid_ids =
      id_.tap == Tap::router_ids ? config_.experts : ceil_div(tokens_, config_.indexer.region);
  decode_integers(row.type, row.data, ids, valid_ids);
  return ids;
}

void TraceTap::read_scores(const StoredRow& row, Index position, std::span<float> scores) const {
  const Index groups = config_.heads.groups;
  for (Index group = 0; group < groups; ++group) {
    decode_floats(row.type, row.data + group * (row.width / groups) * size_of(row.type),
                  part(scores, group, width_ / groups).first(position / config_.indexer.region));
  }
}

void TraceTap::read_regions(const StoredRow& row, Index position, std::span<float> regions) const {
  const Index groups = config_.heads.groups;
  const std::vector<Index> words = read_ids(row);
  for (Index group = 0; group < groups; ++group) {
    std::set<Index> ids;
    if (row.plain_region_ids) ids.insert(position / config_.indexer.region);
    bool malformed = false;
    for (const Index word : part(std::span(words), group, row.width / groups)) {
      const Index id = row.plain_region_ids ? word : word & region_id_mask;
      if (word == -1) continue;
      ids.insert(id);
      malformed |=
          !row.plain_region_ids && word != pack_region(id, position, config_.indexer.region);
    }
    const auto list = part(regions, group, width_ / groups);
    std::ranges::fill(list, -1.0F);
    std::copy_n(ids.begin(), std::min(ids.size(), list.size()), list.begin());
    if (malformed || ids.size() > list.size()) list.back() = canonical_nan();
  }
}

Rows TraceTap::read(const Positions& positions) const {
  Rows rows(positions, width_);
  for (Index i = 0; i < rows.size(); ++i) {
    const StoredRow row = row_at(positions[i]);
    if (id_.tap == Tap::region_scores) {
      read_scores(row, positions[i], rows[i]);
    } else if (id_.tap == Tap::regions) {
      read_regions(row, positions[i], rows[i]);
    } else if (id_.tap == Tap::router_ids) {
      std::ranges::copy(read_ids(row), rows[i].begin());
    } else {
      decode_floats(row.type, row.data, rows[i]);
    }
  }
  return rows;
}

Trace::Trace(const Path& path, const Config& config)
    : files_(path, std::ssize(config.layers)),
      tokens_(tokens_in(files_, config)),
      image_rows_(image() ? placed(*image(), config, tokens_) : Rows()) {
  const std::vector<TapId> valid = taps_of(config);
  for (const TraceTensor& stored : files_.tensors()) {
    if (!stored.id || !std::ranges::binary_search(valid, *stored.id)) {
      warnings_.push_back(unknown_tap_warning(stored, valid, warnings_.size() < spelling_hints));
    } else if (stored.tensor->spec.elements() > 0) {
      taps_.try_emplace(*stored.id, config, *stored.id, std::ssize(tokens_))
          .first->second.add(stored);
    }
  }
  // Before the first region is complete, these two have nothing to compare.
  std::erase_if(taps_, [&](const auto& entry) {
    const auto& [id, tap] = entry;
    return tap.positions().empty() ||
           (id.tap == Tap::region_scores && tap.positions().back() < config.indexer.region);
  });
  if (taps_.empty()) {
    throw InputError("{}: has nothing to check, expected at least one tap beside tokens{}",
                     path.string(), warnings_.empty() ? "" : " (" + warnings_.front() + ")");
  }
  require_router_ids();
}

Rows Trace::inputs_at(const Positions& positions) const {
  if (files_.has_tile()) return image_rows_.select(positions);
  return step5::inputs_at(positions, tokens_, image_rows_);
}

const TraceTap* Trace::find(TapId id) const {
  const auto found = taps_.find(id);
  return found == taps_.end() ? nullptr : &found->second;
}

void Trace::require_router_ids() const {
  for (const auto& [id, tap] : taps_) {
    if (!follows_slots(id.tap)) continue;
    const TapId needed{id.layer, Tap::router_ids};
    const TraceTap* ids = find(needed);
    if (ids != nullptr && std::ranges::includes(ids->positions(), tap.positions())) continue;
    throw InputError("{}: tensor {} follows the port's slots, expected {} at the same positions",
                     path().string(), tap.name(), needed.name());
  }
}

}  // namespace step5
