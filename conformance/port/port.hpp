// A simulated port: the model in foreign arithmetic, with faults on request. It exists to test the
// checker.
#pragma once

#include "conformance/faults/catalogue.hpp"
#include "conformance/port/style.hpp"
#include "golden/images.hpp"

namespace step5::port {

/// Every node's rows; of `logits`, the last. Regions are a mask, as in the oracle.
using Run = std::vector<Rows>;

/// Stands in for one node. `compute` runs its op on the given inputs.
using Compute = std::function<Rows(const std::vector<Rows>& inputs)>;
using NodeOverride = std::function<Rows(std::vector<Rows> inputs, const Compute& compute)>;

struct Defects {
  const Variant* fault = nullptr;
  std::map<TapId, NodeOverride> local;
};

/// For a tile, `tokens` are patch_numbers().
Run run(const Graph& graph, std::span<const Token> tokens, const Style& style,
        const Defects& defects = {}, const std::optional<ImageInput>& image = {});

using TapFilter = std::function<bool(TapId)>;

bool any_tap(TapId id);
/// What most engines can dump: each layer's `out`, `final_norm` and `logits`.
bool layer_output(TapId id);

/// Values are stored as F32, so that no rounding is hidden.
void write_trace(const Graph& graph, std::span<const Token> tokens, const Run& values,
                 const TapFilter& keeps, const Path& path,
                 const std::optional<ImageInput>& image = {});

}  // namespace step5::port
