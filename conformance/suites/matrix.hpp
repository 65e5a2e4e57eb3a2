// Measures the checker: which seeded faults it finds, and whether correct ports ever alarm it.
#pragma once

#include "conformance/port/local_faults.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

/// Runs a simulated port and checks its trace.
class Trial {
 public:
  Trial(const Model& model, Index tokens, const port::Style& style, Seed token_seed);

  const Graph& graph() const { return graph_; }
  port::Run run(const port::Defects& defects = {}) const;
  Report check(const port::Run& values, const port::TapFilter& keeps) const;

 private:
  Graph graph_;
  std::vector<Token> tokens_;
  port::Style style_;
  std::optional<ImageInput> tile_;
};

/// What a check said of a seeded fault.
struct Sighting {
  Verdict verdict = Verdict::conformant;
  std::optional<Finding> first;
};

/// One row of the detection matrix.
struct Detection {
  std::string name;
  const Fault* fault = nullptr;  ///< null for a local fault
  /// Where the faulty run first parts from the same port's correct run; empty if it never does.
  std::optional<TapId> tap;
  Index position = 0;
  Sighting with_all_taps;
  Sighting with_layer_outputs;

  /// The right tap and verdict, and the cause or, for a local fault, the position and no cause.
  bool is_pinpointed() const;
  /// From layer outputs alone.
  bool is_in_right_layer() const;
};

class DetectionMatrix {
 public:
  explicit DetectionMatrix(const Trial& trial) : trial_(trial), correct_(trial.run()) {}

  Detection seed(const Fault& fault, bool with_layer_outputs = true) const;
  Detection seed(const port::LocalFault& fault, bool with_layer_outputs = true) const;

 private:
  Detection detect(const port::Defects& defects, bool with_layer_outputs) const;

  const Trial& trial_;
  port::Run correct_;
};

/// A correct port, drawn from the seed, checked with all taps, with layer outputs, and with a
/// random subset of taps.
struct CorrectRun {
  std::string description;
  Verdict worst = Verdict::exact;
  std::string alarm;  ///< the first finding, if there was one
  Index expert_flips = 0;
  Index region_flips = 0;
};

/// Between `longest` / 2 and `longest` tokens.
CorrectRun try_correct_port(const Model& model, Index longest, Seed seed);

}  // namespace step5
