#include "golden/raw_taps.hpp"

#include "golden/hash.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"
#include "ref_cpu/model/rows.hpp"

namespace step5 {
namespace {

/// Without a config, the rows are taken to be the first leading axes whose count can be placed.
std::vector<Index> guess_positions(const TraceTensor& stored, Index tokens) {
  const TensorSpec& spec = stored.tensor->spec;
  Index rows = 1;
  Index first_axis = 1;
  for (std::size_t axis = 0; axis + 1 < spec.shape.size(); ++axis) {
    rows *= spec.shape[axis];
    if (first_axis == 1) first_axis = rows;
    if (rows == 1) continue;
    if (auto positions = stored.positions(rows, tokens)) return *positions;
  }
  if (first_axis > limits::count) {
    throw InputError("{} is {}, expected at most {} rows", stored.origin(), spec.describe(),
                     limits::count);
  }
  const bool is_one_row = first_axis == 1 && stored.id->tap != Tap::summaries;
  return stored.positions(first_axis, is_one_row ? tokens : INT32_MAX)
      .value_or(position_range(0, first_axis));
}

/// A tile has fewer patches than pixels, which is all that can be said without a config.
Index rows_expected(const TraceFiles& files, const TraceTensor& stored) {
  if (files.has_tile()) return files.image()->side() * files.image()->side();
  return std::max<Index>(std::ssize(files.tokens()) - (stored.id->mtp().value_or(-1) + 1), 1);
}

void add_to(Hasher& hasher, const RawTaps::Row& row) {
  const std::vector<double> values = row.values();
  if (is_float(row.type)) return hasher.add(std::vector<float>(values.begin(), values.end()));
  std::vector<std::int32_t> ids(values.size());
  std::ranges::transform(values, ids.begin(), [](double id) {
    return static_cast<std::int32_t>(std::clamp<double>(id, INT32_MIN, INT32_MAX));
  });
  hasher.add(ids);
}

}  // namespace

std::vector<double> RawTaps::Row::values() const {
  if (is_float(type)) {
    std::vector<float> floats(width);
    decode_floats(type, data, floats);
    return {floats.begin(), floats.end()};
  }
  std::vector<Index> ids(width);
  decode_integers(type, data, ids);
  return {ids.begin(), ids.end()};
}

RawTaps::RawTaps(const Path& path) : files_(path) {
  for (const TraceTensor& stored : files_.tensors()) {
    const TensorSpec& spec = stored.tensor->spec;
    if (!stored.id) ignored_.push_back(stored.origin());
    if (!stored.id || spec.elements() == 0) continue;

    spec.require_readable(stored.origin());
    const std::vector<Index> positions = guess_positions(stored, rows_expected(files_, stored));
    const Index width = spec.elements() / std::ssize(positions);
    for (Index i = 0; i < std::ssize(positions); ++i) {
      const Row row{stored.tensor->data + i * width * size_of(spec.type), spec.type, width};
      if (taps_[*stored.id].emplace(positions[i], row).second) continue;
      throw InputError("{} has position {} a second time, expected each tap and position once",
                       stored.origin(), positions[i]);
    }
  }
  if (taps_.empty()) {
    throw InputError("{}: has nothing to compare, expected at least one tap beside tokens",
                     path.string());
  }
}

Digest RawTaps::digest() const {
  Digest digest = digest_of_input(
      std::vector<Token>(files_.tokens().begin(), files_.tokens().end()), files_.image());
  for (const auto& [id, rows] : taps_) {
    Hasher hasher;
    Positions positions;
    for (const auto& [position, row] : rows) {
      add_to(hasher, row);
      positions.push_back(position);
    }
    digest.add(id, hasher, positions);
    if (id.tap == Tap::vision_image_rows) digest.logits_hash = hasher.hex();
    if (id.tap == Tap::logits && !id.mtp() && rows.contains(digest.tokens - 1)) {
      Hasher last;
      add_to(last, rows.at(digest.tokens - 1));
      digest.logits_hash = last.hex();
    }
    files_.release_pages();
  }
  return digest;
}

}  // namespace step5
