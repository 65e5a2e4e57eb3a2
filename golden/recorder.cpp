#include "golden/recorder.hpp"

#include <fnmatch.h>

#include <memory>
#include <typeinfo>
#include <utility>

#include "golden/regions.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5 {
namespace {

std::set<TapId> matching_taps(const Config& config, const std::vector<std::string>& globs) {
  const std::vector<TapId> all = taps_of(config);
  if (globs.empty()) return {all.begin(), all.end()};
  std::set<TapId> chosen;
  for (const std::string& glob : globs) {
    bool matched = false;
    for (const TapId id : all) {
      if (fnmatch(glob.c_str(), id.name().c_str(), 0) != 0 &&
          fnmatch(glob.c_str(), std::string(short_name_of(id.tap)).c_str(), 0) != 0) {
        continue;
      }
      matched = true;
      chosen.insert(id);
      if (follows_slots(id.tap)) chosen.insert({id.layer, Tap::router_ids});
    }
    if (!matched) {
      throw InputError(
          "\"{}\" matches no tap of this model, expected a pattern such as layers.*.out",
          printable(glob));
    }
  }
  return chosen;
}

std::optional<Positions> rows_to_keep(TapId id, const Selection& selection, Index count) {
  const Tap tap = id.tap;
  if (tap == Tap::logits && (selection.last_logits_only || !selection.rows))
    return Positions{count - 1};
  const bool is_whole = tap == Tap::summaries || (selection.history && is_history(tap)) ||
                        (selection.whole.contains(id) && tap != Tap::logits);
  if (is_whole || !selection.rows) return std::nullopt;
  return Positions(selection.rows->begin(), std::ranges::lower_bound(*selection.rows, count));
}

std::vector<std::int32_t> stored_ids(const Config& config, Tap tap, const Rows& rows) {
  std::vector<std::int32_t> words;
  for (Index row = 0; row < rows.size(); ++row) {
    for (const float value : rows[row]) {
      const auto id = static_cast<std::int32_t>(value);
      words.push_back(
          tap == Tap::regions ? pack_region(id, rows.position(row), config.indexer.region) : id);
    }
  }
  return words;
}

/// As the digest has it, a piece at a time. Empty if the file ends before the tensor does.
std::string stored_hash(const SafetensorsFile& file, const StoredTensor& tensor) {
  constexpr Index piece = 1 << 22;
  if (tensor.data == nullptr) return "";
  const DType type = tensor.spec.type;
  Hasher hasher;
  for (Index first = 0; first < tensor.spec.elements(); first += piece) {
    const Index count = std::min(piece, tensor.spec.elements() - first);
    const StoredTensor part{{"", type, {count}}, tensor.data + first * size_of(type)};
    if (is_float(type)) {
      hasher.add(part.floats());
    } else {
      hasher.add(std::span(reinterpret_cast<const std::int32_t*>(part.data), count));
    }
    file.mapping().release_pages();
  }
  return hasher.hex();
}

/// Whose wants() this thread is inside. That may itself be written with wanted_among().
thread_local const Recorder* recorder_being_asked = nullptr;

/// False if the selection alone answers. A subclass may want more or less than that.
bool must_ask_wants(const Recorder& recorder) {
  return typeid(recorder) != typeid(Recorder) && recorder_being_asked != &recorder;
}

}  // namespace

Recorder::Recorder(const Config& config, std::span<const Token> tokens, const Selection& selection,
                   const Path& trace_path, Path draft, const std::optional<ImageInput>& image)
    : config_(config),
      token_count_(std::ssize(tokens)),
      draft_(std::move(draft)),
      of_input_(digest_of_input(tokens, image)) {
  if (selection.rows && !selection.rows->empty() && selection.rows->back() >= token_count_) {
    throw InputError("row {} is past the sequence, expected 0 to {}", selection.rows->back(),
                     token_count_ - 1);
  }
  for (const TapId id : matching_taps(config, selection.globs)) {
    const Index count = row_count(config, id, token_count_);
    if (count == 0 || row_width(config, id.tap, token_count_) == 0) continue;
    std::optional<Positions> rows = rows_to_keep(id, selection, count);
    if (rows && rows->empty() && count < token_count_) continue;
    if (selection.first_position > 0) {
      const Positions own = position_range(row_count(config, id, selection.first_position), count);
      rows = shared(rows.value_or(own), own);
      if (rows->empty()) continue;
    }
    taps_[id].rows = rows;
  }
  if (!trace_path.empty()) open_trace(trace_path, tokens, image, selection);
}

void Recorder::open_trace(const Path& path, std::span<const Token> tokens,
                          const std::optional<ImageInput>& image, const Selection& selection) {
  std::map<std::string, std::vector<std::int32_t>> lists;
  if (!config_.is_tower()) lists["tokens"].assign(tokens.begin(), tokens.end());
  std::vector<TensorSpec> specs;
  for (const auto& [id, tap] : taps_) {
    Shape shape = row_shape(config_, id.tap, token_count_);
    shape.insert(shape.begin(),
                 tap.rows ? std::ssize(*tap.rows) : row_count(config_, id, token_count_));
    specs.push_back({id.name(), type_of(id.tap), shape});
    if (!tap.rows) continue;
    const bool is_shared =
        selection.first_position == 0 && id.tap != Tap::logits && tap.rows == selection.rows;
    const std::string list = is_shared ? "positions" : id.name() + ".positions";
    lists[list].assign(tap.rows->begin(), tap.rows->end());
  }
  for (const auto& [name, list] : lists) specs.push_back({name, DType::i32, {std::ssize(list)}});
  if (image) specs.push_back(image->spec());

  // Nothing about the back end goes in, so that equal runs give equal files.
  file_.emplace(path, specs,
                Metadata{{"step5_trace", std::to_string(trace_version)},
                         {"step5_arithmetic", std::to_string(arithmetic_version)}},
                draft_);
  for (const auto& [name, list] : lists) file_->append(name, std::as_bytes(std::span(list)));
  if (image) file_->append(image->name, image->values);
}

bool Recorder::wants(TapId tap, Index position) const {
  const auto found = taps_.find(tap);
  if (found == taps_.end()) return false;
  const std::optional<Positions>& rows = found->second.rows;
  return !rows || std::ranges::binary_search(*rows, position);
}

bool Recorder::may_want(TapId tap) const { return taps_.contains(tap) || must_ask_wants(*this); }

Positions Recorder::wanted_among(TapId tap, const Positions& positions) const {
  if (must_ask_wants(*this)) {
    const auto leave = [outer = std::exchange(recorder_being_asked, this)](const Recorder*) {
      recorder_being_asked = outer;
    };
    const std::unique_ptr<const Recorder, decltype(leave)> on_exit(this, leave);
    Positions wanted = positions;
    std::erase_if(wanted, [&](Index position) { return !wants(tap, position); });
    return wanted;
  }
  const auto found = taps_.find(tap);
  if (found == taps_.end() || positions.empty()) return {};
  const std::optional<Positions>& rows = found->second.rows;
  if (!rows) return positions;
  return shared(positions, {std::ranges::lower_bound(*rows, positions.front()),
                            std::ranges::upper_bound(*rows, positions.back())});
}

void Recorder::take(TapId tap, const Rows& rows) {
  Hasher& hasher = taps_.at(tap).hasher;
  if (type_of(tap.tap) == DType::i32) {
    const std::vector<std::int32_t> ids = stored_ids(config_, tap.tap, rows);
    hasher.add(ids);
    if (file_) file_->append(tap.name(), std::as_bytes(std::span(ids)));
    return;
  }
  Rows scores;
  if (tap.tap == Tap::region_scores) {
    scores = widened_scores(rows, config_.heads.groups, token_count_ / config_.indexer.region);
  }
  const std::span<const float> values = (tap.tap == Tap::region_scores ? scores : rows).values();
  hasher.add(values);
  if (file_) file_->append(tap.name(), values);
}

Digest Recorder::digest_before(Index layer) const {
  Digest digest = resumed_;
  digest.tokens = of_input_.tokens;
  digest.tokens_hash = of_input_.tokens_hash;
  for (const auto& [id, tap] : taps_) {
    if (id.layer >= layer) break;
    digest.add(*parse_tap(id.name()), tap.hasher, tap.rows.value_or(Positions()));
  }
  return digest;
}

Digest Recorder::suspend(Index layer) const {
  if (file_) file_->sync_draft();
  return digest_before(layer);
}

void Recorder::resume(Index layer, Digest finished) {
  constexpr auto id_of = [](const auto& entry) { return entry.first; };
  if (!std::ranges::equal(finished.taps, digest_before(layer).taps, {}, id_of, id_of)) {
    throw InputError("{}: its progress lists other taps, expected those before layer {}",
                     draft_.string(), layer);
  }
  resumed_ = std::move(finished);
  if (!file_) return;
  const SafetensorsFile draft(draft_, SafetensorsFile::Truncation::allowed);
  if (std::ssize(draft.mapping().bytes()) > draft.whole_bytes()) {
    throw InputError("{}: is damaged, expected at most {} bytes", draft_.string(),
                     draft.whole_bytes());
  }
  for (const auto& [id, hash] : resumed_.taps) {
    if (stored_hash(draft, draft.at(id.name())) != hash) {
      throw InputError("{}: tensor {} is damaged, expected the values that were recorded",
                       draft_.string(), id.name());
    }
    file_->keep(id.name());
  }
}

Digest Recorder::finish(std::span<const float> logits) {
  if (file_) file_->commit();
  Digest digest = digest_before(INT64_MAX);
  digest.logits_hash = hash_of(logits);
  return digest;
}

Digest record_tile(Engine& engine, const ImageInput& tile, Recorder& recorder) {
  const Rows rows = engine.encode(placed(tile, engine.model().config, {}), &recorder);
  return recorder.finish(rows.values());
}

}  // namespace step5
