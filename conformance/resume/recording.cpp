#include "conformance/resume/recording.hpp"

#include <fmt/format.h>

#include "conformance/resume/terms.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/shards.hpp"

namespace step5::resume {
namespace {

constexpr const char* residual_name = "out";

bool ends_layer(TapId id) { return id.tap == Tap::out && !id.mtp(); }

std::string selection_term(const Selection& selection, bool has_trace, bool has_stages) {
  return text_term(fmt::format("{}; {}; {}; {}{}", fmt::join(selection.globs, ","),
                               fmt::join(selection.rows.value_or(Positions()), ","),
                               selection.history, has_trace, has_stages ? "; mtp" : ""));
}

}  // namespace

Recording::Recording(const Model& model, std::span<const Token> tokens, const Selection& selection,
                     const Path& trace, const Path& folder, const std::optional<ImageInput>& image)
    : config_(model.config),
      tokens_(tokens),
      image_rows_(image ? placed(*image, config_, tokens) : Rows()) {
  if (!folder.empty()) {
    folder_.emplace(
        folder, "record",
        Terms{{"model", model_term(model)},
              {small_tensors_name, small_tensors_term(model)},
              {"tokens", digest_of_input(tokens, image).tokens_hash},
              {"selection", selection_term(selection, !trace.empty(), config_.stages > 0)}});
  }
  recorder_.emplace(config_, tokens, selection, trace, draft(), image);
  if (folder_ && folder_->saved()) restore(*folder_->saved());
}

std::string Recording::notice() const {
  if (first_layer_ == 0) return "";
  return fmt::format("Resuming after {} of {} layers.\n", first_layer_, config_.layers.size());
}

Digest Recording::run(Engine& engine, std::span<const Index> passes, OnLayer on_layer) {
  Resumption from{first_layer_};
  if (first_layer_ > 0) {
    const auto file = std::make_shared<SafetensorsFile>(residual_before(first_layer_));
    from.residual = [file, width = config_.hidden](const Positions& positions) {
      const Matrix stored{DType::f32, 0, width, file->at(residual_name).data};
      Rows rows(positions, width);
      for (Index row = 0; row < rows.size(); ++row) {
        decode_floats(stored.type, stored.row_bytes(positions[row]), rows[row]);
      }
      file->mapping().release_pages();
      return rows;
    };
  }
  on_layer_ = std::move(on_layer);
  show(first_layer_);
  return recorder_->finish(engine.run_whole(tokens_, passes, this, from, image_rows_));
}

void Recording::remove_progress() const {
  if (folder_) folder_->remove();
}

bool Recording::wants(TapId tap, Index position) const {
  return !wanted_among(tap, {position}).empty();
}

bool Recording::may_want(TapId tap) const { return ends_layer(tap) || recorder_->may_want(tap); }

Positions Recording::wanted_among(TapId tap, const Positions& positions) const {
  if (!ends_layer(tap)) return recorder_->wanted_among(tap, positions);
  if (folder_) return positions;
  return united(recorder_->wanted_among(tap, positions),
                shared(positions, {std::ssize(tokens_) - 1}));
}

void Recording::take(TapId tap, const Rows& rows) {
  const Positions recorded = recorder_->wanted_among(tap, rows.positions());
  if (!recorded.empty()) {
    std::ssize(recorded) == rows.size() ? recorder_->take(tap, rows)
                                        : recorder_->take(tap, rows.select(recorded));
  }
  if (!ends_layer(tap)) return;
  if (folder_) add_to_residual(tap.layer + 1, rows);
  if (rows.positions().back() + 1 < std::ssize(tokens_)) return;
  if (folder_) save(tap.layer + 1);
  show(tap.layer + 1);
}

Path Recording::draft() const { return folder_ ? folder_->file("trace") : Path(); }

Path Recording::residual_before(Index layer) const {
  return folder_->file(fmt::format("residual-{}", layer));
}

TensorSpec Recording::residual_spec() const {
  return {residual_name, DType::f32, {std::ssize(tokens_), config_.hidden}};
}

void Recording::restore(const JsonField& state) {
  first_layer_ = state["layers"].integer(1, std::ssize(config_.layers));
  const Path residual = residual_before(first_layer_);
  if (files_term(residual) != state["residual"].string() ||
      !satisfies(SafetensorsFile(residual).at(residual_name).spec, residual_spec())) {
    throw InputError("{}: is damaged, expected the values that were recorded", residual.string());
  }
  Digest finished;
  for (const auto& [name, ignored] : state["taps"].object().items()) {
    const std::optional<TapId> id = parse_tap(name);
    if (!id) state["taps"].fail("names of taps");
    finished.taps[*id] = state["taps"][name].string();
  }
  const JsonField with_nan = state["taps_with_nan"];
  for (Index i = 0; i < with_nan.list_size(); ++i) {
    if (!state["taps"].has(with_nan[i].string())) with_nan[i].fail("one of the taps");
    finished.taps_with_nan.insert(with_nan[i].string());
  }
  recorder_->resume(first_layer_, finished);
}

void Recording::add_to_residual(Index next_layer, const Rows& rows) {
  if (!residual_) residual_.emplace(residual_before(next_layer), std::vector{residual_spec()});
  residual_->append(residual_name, std::as_bytes(rows.values()));
}

void Recording::save(Index next_layer) {
  residual_->commit();
  residual_.reset();
  const Digest finished = recorder_->suspend(next_layer);
  OrderedJson taps = OrderedJson::object();
  for (const auto& [id, hash] : finished.taps) taps[id.name()] = hash;
  folder_->save({{"layers", next_layer},
                 {"residual", files_term(residual_before(next_layer))},
                 {"taps", taps},
                 {"taps_with_nan", finished.taps_with_nan}},
                {draft(), residual_before(next_layer)});
}

void Recording::show(Index layer) {
  const Index layers = std::ssize(config_.layers);
  on_layer_(layer < layers ? fmt::format("layer {}", layer) : "logits", layer, layers + 1);
}

}  // namespace step5::resume
