// A trace, as `diff` and `check` read it.
#include "conformance/check.hpp"
#include "conformance/diff.hpp"
#include "ref_cpu/base/error.hpp"
#include "tools/fuzz/target.hpp"

namespace step5::fuzz {
namespace {

/// A check takes far longer than a reading, so only files of every fourth size get one.
constexpr Index checked_every = 4;

void run_trace(std::string_view input) {
  const Path path = put("trace.safetensors", input);
  try {
    to_text(digest_of(path));
  } catch (const InputError&) {  // `check` has its own rules
  }
  const Trace trace(path, small_model().config);
  for (const auto& [id, tap] : trace.taps()) tap.read(tap.positions());
  if (std::ssize(input) % checked_every != 0) return;
  const Report report = check(small_model(), trace, {.drift = true});
  terminal_report(report, Verdict::conformant, true);
  json_report(report, Verdict::conformant);
}

Seeds trace_seeds() {
  const std::vector<Selection> selections{
      {.globs = {"embed", "layers.0.attn_norm"}},
      {.globs = {"layers.0.?_rope", "layers.0.v_proj", "layers.0.attn_heads"}},
      {.globs = {"summaries", "region_scores", "regions"}},
      {.globs = {"regions", "layers.1.attn_heads"}, .rows = {{2, 6}}},
      {.globs = {"router_*", "expert_act"}},
      {.globs = {"out", "logits"}}};
  Seeds seeds;
  for (const Selection& selection : selections) {
    std::string& seed = seeds.emplace_back(recorded(selection));
    seed.resize(ceil_div(std::ssize(seed), checked_every) * checked_every);
  }
  return seeds;
}

}  // namespace

const Target trace{run_trace, trace_seeds};

}  // namespace step5::fuzz
