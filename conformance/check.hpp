// Judges a port's trace by replay. docs/bounds.md explains how.
#pragma once

#include "conformance/profile/profile.hpp"
#include "conformance/report/report.hpp"
#include "conformance/weights/needs.hpp"
#include "golden/trace.hpp"
#include "ref_cpu/model/host_engine.hpp"

namespace step5::fp32 {
class Machine;
}

namespace step5 {

struct CheckProgress;  // conformance/diagnosis/checker.hpp

struct CheckOptions {
  /// Judge only the taps of these layers, numbered as in a TapId.
  std::optional<Positions> layers;
  /// Off: judge only the rows whose inputs are in the trace.
  bool fills_gaps = true;
  /// Off: put even the project's own traces before the oracle. The verdict is then never `exact`.
  bool tries_exact = true;
  /// Leave out the taps after the first that is wrong.
  bool fail_fast = false;
  bool coverage = true;
  bool drift = false;
  /// What the port does differently on purpose.
  Profile profile;
  /// Judge only this share of the layers, for merge_reports().
  std::optional<Shard> shard;
  /// Called before each tap, with how many are done and how many there are.
  std::function<void(const std::string& tap, Index done, Index total)> on_tap;
  /// Computes the project's own arithmetic. Empty for the cpu back end; all give the same report.
  Evaluator evaluator;
  /// Called between layers, wherever the trace holds all that the later ones need.
  std::function<void(const CheckProgress&)> on_progress;
  /// Goes on from what on_progress was given by the same check.
  const CheckProgress* resumes = nullptr;
  /// Reruns the gaps. Null for the CPU, or cuda::fp32_machine(); both give the same report.
  std::shared_ptr<fp32::Machine> machine;
  /// Judge only this many rows of each layer.
  std::optional<Index> sample;
  /// Only warn of a port's weights that quantising the model's cannot explain.
  bool trusts_weights = false;
};

/// For a port's own weights, pass a model from ref_cpu/checkpoint/overlay.hpp.
Report check(const Model& model, const Trace& trace, const CheckOptions& given = {});

/// Roughly how long the same check takes if it passes, from a trial of this machine's speed. Zero
/// for one that is too small to be worth the trial.
double estimated_seconds(const Model& model, const Trace& trace, const CheckOptions& options = {});

/// The weights that the same check reads.
std::vector<NeededWeight> weights_needed(const Model& model, const Trace& trace,
                                         const CheckOptions& options = {});

/// The options' profile, with what else the trace shows the port to do.
Profile draft_profile(const Model& model, const Trace& trace, const CheckOptions& options = {});

}  // namespace step5
