// What to ask of a port, and judging exactly that.
#pragma once

#include "conformance/certify/protocol/driver.hpp"
#include "conformance/certify/protocol/excerpt.hpp"
#include "conformance/check.hpp"

namespace step5::certify {

/// The longest sequence for which attention to every key is right: 4,104 in the release.
Index dense_limit(const Config& config);

/// The narrowest format among the model's experts, as a job names it.
std::string_view experts_of(const Model& model);

/// Asks for only some rows: those around each boundary, the last few, an even spread, and `also`.
/// What later rows look back on stays whole.
void sample_rows(Sequence& sequence, const Config& config, const Positions& also = {});

/// Opens the trace of an answer that is done. One that is unreadable, partial or of other tokens is
/// rejected, and null is returned.
std::unique_ptr<Trace> accept_trace(Driver& driver, Answer& answer, const Config& config,
                                    const Sequence& sequence);

/// The same for each sequence of a job. One with a prefix gets the rows that it was served from the
/// cache. It is null if the port did not honour the schedule, since it may have read others.
std::vector<std::unique_ptr<Trace>> accept_traces(Driver& driver, Answer& answer,
                                                  const Config& config, const Job& job);

/// The model with the weights that the answer names, if any. An unusable overlay is rejected.
Model accept_weights(Driver& driver, Answer& answer, const Model& model);

/// The wanted rows that the trace has.
RowsByTap rows_given(const Trace& trace, const Config& config, const Sequence& sequence);

/// Checks the wanted rows and no others. The report has no taps if the trace has none of them. The
/// answer is rejected if its weights prove unusable as they are read.
Report check_answer(Driver& driver, Answer& answer, const Model& model, const Trace& trace,
                    const Sequence& sequence, const CheckOptions& options);

/// Each layer's `out`, `final_norm` and `logits`.
std::set<TapId> results_among(std::set<TapId> taps);

/// Across more than a layer only gross faults show, so a pass needs each layer's output, and the
/// logits. Only equal bits at the very end make up for them. Returns the first that is lacking.
std::optional<TapId> indispensable_gap(const Trace& trace, const Sequence& sequence,
                                       Verdict verdict);

/// Such as "wrong at layers.0.attn_heads, position 24: window-off-by-one".
std::string brief_finding(const Finding& finding);

/// The first of `taps` whose bits differ in a row that both traces have.
std::optional<TapId> first_change(const Trace& a, const Trace& b, const std::set<TapId>& taps);

}  // namespace step5::certify
