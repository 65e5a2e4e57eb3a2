#include "conformance/certify/protocol/wanted.hpp"

#include "conformance/report/merge.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5::certify {
namespace {

constexpr Index spread_rows = 12;
constexpr Index last_rows = 4;

/// Of the wanted rows, those without which an answer is partial. An engine may take the final norm
/// of the last row alone, and skip the selection while every region is kept.
Positions required_rows(const Config& config, const Sequence& sequence, TapId id) {
  if (id.tap == Tap::final_norm) return sequence.rows_of(config, {id.layer, Tap::logits});
  Positions rows = sequence.rows_of(config, id);
  std::erase_if(rows,
                [&](Index row) { return row < row_count(config, id.tap, sequence.cached()); });
  if (is_in_indexer(id.tap) && !is_history(id.tap)) {
    std::erase_if(rows, [&](Index row) { return row < dense_limit(config); });
  }
  return rows;
}

/// A cache gives back keys and values, but no layer's output.
bool has_recomputed(const Trace& trace, Index cached) {
  return std::ranges::any_of(trace.taps(), [&](const auto& tap) {
    return tap.first.tap == Tap::out && tap.second.positions().front() < cached;
  });
}

/// A fault stays a blind spot only if no part rules it out.
void append_report(Report& whole, const Report& part) {
  if (whole.taps.empty()) {
    whole = part;
    return;
  }
  append_findings(whole, part);
  if (!whole.blind_spots || !part.blind_spots) return whole.blind_spots.reset();
  std::erase_if(*whole.blind_spots, [&](const BlindSpot& spot) {
    return std::ranges::count(*part.blind_spots, spot.fault, &BlindSpot::fault) == 0;
  });
}

// A layer's `out` is whole only for the sake of the next layer's history. So the check is cut
// there: the part before judges its sampled rows, and the part after starts from all of them.
Report check_wanted(const Model& model, const Trace& trace, const Sequence& sequence,
                    const CheckOptions& options) {
  const RowsByTap given = rows_given(trace, model.config, sequence);
  Report report;
  RowsByTap part;
  Positions layers;
  for (const auto& [id, rows] : given) {
    const bool is_cut = id.tap == Tap::out && !id.mtp() && sequence.whole.contains(id);
    part[id] = is_cut ? shared(rows, *sequence.rows) : rows;
    layers = united(layers, {id.layer});
    if (!is_cut && id != given.rbegin()->first) continue;

    CheckOptions for_part = options;
    for_part.layers = options.layers ? shared(layers, *options.layers) : layers;
    if (!for_part.layers->empty()) {
      const ScratchFolder folder;
      write_excerpt(trace, model.config, part, folder.path());
      append_report(report, check(model, Trace(folder.path(), model.config), for_part));
    }
    if (options.fail_fast && report.verdict == Verdict::wrong) break;
    part = {{id, rows}};
    layers.clear();
  }
  report.trace = trace.path();
  report.warnings.insert(report.warnings.end(), trace.warnings().begin(), trace.warnings().end());
  return report;
}

}  // namespace

Index dense_limit(const Config& config) {
  const IndexerConfig& indexer = config.indexer;
  return indexer.region > 0 ? (indexer.topk + 1) * indexer.region : config.max_positions;
}

std::string_view experts_of(const Model& model) {
  std::string_view narrowest = "bf16";
  for (const LayerWeights& layer : model.layers) {
    if (layer.experts.gate.is_nvfp4()) return "nvfp4";
    if (layer.experts.gate.is_fp8()) narrowest = "fp8";
  }
  return narrowest;
}

void sample_rows(Sequence& sequence, const Config& config, const Positions& also) {
  const Index length = sequence.length();
  const Index limit = dense_limit(config);
  const Index region = config.indexer.region;
  Positions rows = united(also, sample(position_range(sequence.cached(), length), spread_rows));
  rows = united(rows, position_range(std::max<Index>(length - last_rows, 0), length));
  if (length > limit) rows = united(rows, sample(position_range(limit, length), spread_rows));
  for (const Index boundary :
       {region, config.window, limit - region, limit, limit + region, sequence.prefill}) {
    rows = united(rows, {boundary - 1, boundary});
  }
  std::erase_if(rows, [&](Index row) { return row < sequence.cached() || row >= length; });
  sequence.rows = rows;

  const Index last_layer = sequence.last_layer.value_or(layers_of(config).back());
  sequence.whole.clear();
  for (const TapId id : sequence.taps) {
    if (is_history(id.tap) || (id.tap == Tap::out && id.layer < last_layer)) {
      sequence.whole.insert(id);
    }
  }
}

std::unique_ptr<Trace> accept_trace(Driver& driver, Answer& answer, const Config& config,
                                    const Sequence& sequence) {
  try {
    const TraceFiles files(sequence.out);
    if (sequence.image && !(files.image() && files.image()->agrees_with(*sequence.image))) {
      driver.reject(
          answer, Failure::stale,
          fmt::format("{}: tensor {} is missing or differs, expected that of the job's image",
                      sequence.out.string(), sequence.image->name));
      return nullptr;
    }
    if (!sequence.image && files.image())
      throw InputError("{} is there, expected no image in this job", files.image()->origin);
    const std::vector<Index>& tokens = files.tokens();
    const Index same = std::ranges::mismatch(tokens, sequence.tokens).in1 - tokens.begin();
    if (!sequence.has_tile() && same < std::max(std::ssize(tokens), sequence.length())) {
      driver.reject(answer, Failure::stale,
                    fmt::format("{}: its {} tokens differ from the job's {}, from position {}",
                                sequence.out.string(), tokens.size(), sequence.length(), same));
      return nullptr;
    }
    auto trace = std::make_unique<Trace>(sequence.out, config);
    for (const TapId id : sequence.taps) {
      const TraceTap* tap = trace->find(id);
      if (tap == nullptr) continue;
      const Positions missing = without(required_rows(config, sequence, id), tap->positions());
      if (missing.empty()) continue;
      throw InputError("{}: tensor {} lacks the rows {}, expected every wanted row",
                       sequence.out.string(), tap->name(), ranges_text(missing));
    }
    return trace;
  } catch (const InputError& error) {
    driver.reject(answer, Failure::garbage, error.what());
    return nullptr;
  }
}

std::vector<std::unique_ptr<Trace>> accept_traces(Driver& driver, Answer& answer,
                                                  const Config& config, const Job& job) {
  std::vector<std::unique_ptr<Trace>> traces;
  for (const Sequence& sequence : job.sequences) {
    if (!answer.is_done()) return {};
    traces.push_back(accept_trace(driver, answer, config, sequence));
  }
  if (!answer.is_done()) return {};
  for (std::size_t i = 0; i < traces.size() && answer.reply.not_honoured.empty(); ++i) {
    if (has_recomputed(*traces[i], job.sequences[i].cached()))
      answer.reply.not_honoured.emplace_back("prefix, since the trace has layer outputs within it");
  }
  std::set<Index> begun;  // a donor has begun before those that hit it
  for (const Step& step : job.steps) {
    for (const Feed& feed : step) {
      const Sequence& sequence = job.sequences[feed.sequence];
      if (!begun.insert(feed.sequence).second || sequence.cached() == 0) continue;
      std::unique_ptr<Trace>& trace = traces[feed.sequence];
      if (!answer.reply.not_honoured.empty()) trace.reset();
      if (!trace || trace->taps().empty()) continue;
      const Path folder = job.folder() / fmt::format("with-prefix-{}", feed.sequence);
      write_with_prefix(*trace, *traces[sequence.prefix->of], sequence.cached(), config, folder);
      try {
        trace = std::make_unique<Trace>(folder, config);
      } catch (const InputError& error) {
        driver.reject(answer, Failure::garbage, error.what());
        return {};
      }
    }
  }
  return traces;
}

Model accept_weights(Driver& driver, Answer& answer, const Model& model) {
  if (!answer.is_done() || answer.reply.weights.empty()) return model;
  try {
    return with_overlay(model, answer.reply.weights);
  } catch (const InputError& error) {
    driver.reject(answer, Failure::garbage, error.what());
    return model;
  }
}

RowsByTap rows_given(const Trace& trace, const Config& config, const Sequence& sequence) {
  RowsByTap given;
  for (const TapId id : sequence.taps) {
    const TraceTap* tap = trace.find(id);
    Positions rows =
        tap != nullptr ? shared(sequence.rows_of(config, id), tap->positions()) : Positions();
    if (!rows.empty()) given[id] = std::move(rows);
  }
  return given;
}

Report check_answer(Driver& driver, Answer& answer, const Model& model, const Trace& trace,
                    const Sequence& sequence, const CheckOptions& options) {
  try {
    return check_wanted(model, trace, sequence, options);
  } catch (const InputError& error) {
    if (answer.reply.weights.empty()) throw;
    driver.reject(answer, Failure::garbage, error.what());
    return {};
  }
}

std::set<TapId> results_among(std::set<TapId> taps) {
  std::erase_if(taps, [](TapId id) { return !is_layer_output(id.tap); });
  return taps;
}

std::optional<TapId> indispensable_gap(const Trace& trace, const Sequence& sequence,
                                       Verdict verdict) {
  const bool ends_exact =
      verdict == Verdict::exact && trace.find(*sequence.taps.rbegin()) != nullptr;
  for (const TapId id : results_among(sequence.taps)) {
    if (id.mtp() && *id.mtp() + 1 >= std::ssize(trace.tokens())) continue;  // it has no rows
    const bool has_stand_in =
        (ends_exact && id.tap != Tap::logits) || id.tap == Tap::final_norm ||
        id.tap == Tap::vision_pre_norm ||
        (id.tap == Tap::out && !id.mtp() && trace.find({id.layer + 1, Tap::final_norm}));
    if (trace.find(id) == nullptr && !has_stand_in) return id;
  }
  return std::nullopt;
}

std::string brief_finding(const Finding& finding) {
  const std::string text = finding_text(finding);
  const std::string place = text.substr(0, text.find('\n'));
  return finding.causes.empty() ? place : fmt::format("{}: {}", place, finding.causes.front()->id);
}

std::optional<TapId> first_change(const Trace& a, const Trace& b, const std::set<TapId>& taps) {
  for (const TapId id : taps) {
    if (a.find(id) == nullptr || b.find(id) == nullptr) continue;
    for (const Index row : shared(a.find(id)->positions(), b.find(id)->positions())) {
      const Rows before = a.find(id)->read({row});
      const Rows after = b.find(id)->read({row});
      if (!std::ranges::equal(std::as_bytes(before.values()), std::as_bytes(after.values()))) {
        return id;
      }
    }
  }
  return std::nullopt;
}

}  // namespace step5::certify
