// Reruns a port with finer taps until one op is left. docs/bisect.md describes it.
#pragma once

#include "conformance/certify/protocol/driver.hpp"
#include "conformance/check.hpp"

namespace step5::certify {

struct BisectOptions {
  Verdict required = Verdict::conformant;
  CheckOptions check;
  Path weights;       ///< the port's own, unless its reply names others
  Index budget = 16;  ///< of runs

  Path checkpoint;  ///< the model, as the port is given it
  std::vector<Token> tokens;
  /// Without it the last few tokens are decoded, unless the port refuses that.
  std::optional<Index> prefill;

  /// The command that judges a trace of this model, but for the weights and the trace.
  CommandLine check_command;
  std::function<void(std::string_view)> on_job = [](std::string_view /*id*/) {};
  std::optional<ImageInput> image_rows;  ///< for the placeholders among `tokens`
};

struct Bisection {
  /// `span`: a fault lies in several ops, which no taps told apart.
  enum class Outcome { passed, op, span, undecided };

  struct Run {
    std::string job;
    Index tokens = 0;
    std::string asked;
    std::string result;
  };

  /// Where finer taps changed the coarse ones.
  struct Bypass {
    std::vector<std::string> from;
    std::string to;
    std::set<TapId> by;  ///< the taps that do it, as far as they were singled out
  };

  Outcome outcome = Outcome::undecided;
  std::optional<Finding> finding;
  std::set<TapId> unseen;  ///< the taps inside a span
  std::optional<Bypass> bypass;
  Positions tapped_layers;  ///< those that were seen op by op, by depth_of()
  std::vector<Run> runs;
  Index runs_to_locate = 0;
  std::optional<Answer> port_failure;
  std::vector<std::string> notes;

  /// The shortest prompt that was seen to fail, and whether one token fewer was seen to pass.
  std::vector<Token> tokens;
  Index prefill = 0;
  bool is_shortest = false;

  /// What is left of a schedule. `is_shortest` then says that no reduction of it fails.
  std::string schedule;

  Path reproducer;
  CommandLine recheck;

  /// Offline: the taps to dump next, if any would help.
  std::optional<Sequence> next;
};

Bisection bisect_port(Driver& driver, const Model& model, const BisectOptions& options);

/// Runs nothing. `traces` are the dumps so far, of one prompt, from the coarsest to the latest.
Bisection bisect_offline(const Model& model, const std::vector<Path>& traces,
                         const BisectOptions& options);

/// The span of the layer whose output, `change`, depends on the taps.
Bisection::Bypass bypass_at(TapId change, const Config& config);

std::string_view name_of(Bisection::Outcome outcome);
std::string bisection_text(const Bisection& result);
std::string bisection_json(const Bisection& result);

}  // namespace step5::certify
