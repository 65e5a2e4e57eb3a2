#include "golden/converter/traps.hpp"

#include "ref_cpu/base/ranges.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

namespace step5::converter {
namespace {

// The model adds 1 to its RMS norms' weights, so the stored ones lie around zero. A mean past
// these is nearer to a weight that has had the 1 added. Those of queries and keys run higher.
constexpr double suspect_mean = 0.5;
constexpr double suspect_head_mean = 1.0;

std::string layers_named(const std::vector<Index>& layers) {
  return (layers.size() == 1 ? "layer " : "layers ") + as_ranges(layers);
}

void warn_of_schedule(Inspection& inspection) {
  std::vector<Index> late_dense;
  std::vector<Index> in_bf16;
  Index moe_layers = 0;
  for (Index index = 0; index < std::ssize(inspection.layers); ++index) {
    const LayerSurvey& layer = inspection.layers[index];
    if (layer.kind.moe) ++moe_layers;
    if (!layer.kind.moe && moe_layers > 0) late_dense.push_back(index);
    if (std::ranges::count(layer.stacks, "BF16") > 0) in_bf16.push_back(index);
  }
  if (!late_dense.empty()) {
    inspection.warnings.push_back(fmt::format(
        "{}: dense, after MoE layers. A count of leading dense layers does not describe this model",
        layers_named(late_dense)));
  }
  if (!in_bf16.empty() && std::ssize(in_bf16) < moe_layers) {
    inspection.warnings.push_back(fmt::format(
        "{}: BF16 experts, unlike the other MoE layers. A stack is quantised when its scales exist",
        layers_named(in_bf16)));
  }
}

void warn_of_shifted_norms(const Model& model, const Headers& headers, Inspection& inspection) {
  Index seen = 0;
  std::vector<std::string> suspects;
  const auto look_at = [&](const Weight& norm, double limit) {
    const StoredTensor* stored = norm ? headers.find(norm.spec.name) : nullptr;
    if (stored == nullptr || stored->data == nullptr || !is_float(stored->spec.type)) return;
    if (stored->spec.shape != norm.spec.shape) return;
    const std::vector<float> values = stored->floats();
    const double mean =
        std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
    ++seen;
    if (mean > limit) suspects.push_back(fmt::format("{} has mean {:.2f}", norm.spec.name, mean));
  };
  for (const LayerWeights& w : model.layers) {
    for (const Weight& norm : {w.attn_norm, w.ffn_norm, w.indexer.q_norm}) {
      look_at(norm, suspect_mean);
    }
    for (const Weight& norm : {w.q_norm, w.k_norm}) look_at(norm, suspect_head_mean);
  }
  look_at(model.final_norm, suspect_mean);
  if (suspects.empty()) return;
  inspection.warnings.push_back(
      fmt::format("{} of {} norm weights look as if 1 was already added ({}). The model adds it",
                  suspects.size(), seen, suspects.front()));
}

}  // namespace

void warn_of_traps(const Model& model, const Headers& headers, Inspection& inspection) {
  warn_of_schedule(inspection);
  warn_of_shifted_norms(model, headers, inspection);
}

}  // namespace step5::converter
