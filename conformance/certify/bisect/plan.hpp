// Which taps to ask for next.
#pragma once

#include "conformance/certify/bisect/observation.hpp"

namespace step5::certify {

/// Each layer's `out`, `final_norm` and `logits`, with every tap of `layers`. The run may stop
/// after the last of those.
void want_layers(Sequence& sequence, const Config& config, const Positions& layers);

/// Asks for `taps` too, and for what they cannot be read without.
void want_taps(Sequence& sequence, const std::set<TapId>& taps);

/// Where finer taps could lead to the observation's finding, or to an earlier sign of it.
Positions suspect_layers(const Observation& seen, Verdict required);

/// The fewest first layers that have each kind of attention, feed-forward and format of experts,
/// and the prediction stages.
/// Faint faults do not show in a layer's output, but they are in every layer of their kind.
Positions layers_of_each_kind(const Model& model);

/// The first of `layers`, and as many more as keep a trace of `rows` rows to a bearable size.
Positions layers_that_fit(const Positions& layers, const Config& config, Index rows, Index tokens);

}  // namespace step5::certify
