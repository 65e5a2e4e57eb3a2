// Runs and judges single cases, and gathers what they share.
#pragma once

#include "conformance/certify/server/endpoint.hpp"
#include "conformance/certify/suite/certify.hpp"
#include "conformance/certify/suite/prompts.hpp"
#include "conformance/text/judge.hpp"

namespace step5::certify {

class Examiner {
 public:
  Examiner(Driver& driver, const CertifyOptions& options);

  CaseResult run_model(const Area& area, const ModelCase& plan, const std::string& experts);
  CaseResult run_probe(const Area& area, const ProbeCase& plan);
  CaseResult run_op(const std::string& op);
  CaseResult run_text(text::Suite suite);

  /// After an area's last case. It is incomplete if no case could have shown a fault that it is
  /// there to rule out.
  void require_coverage(AreaResult& result);

  /// Whether the port has ever answered or refused a job in good order.
  bool has_heard_port() const { return has_heard_port_; }
  /// Adds the fixtures, the coverage and the warnings, and removes the jobs that did not fail.
  void finish(Certificate& certificate);

 private:
  /// A job that runs the model, and its outcome.
  struct Attempt {
    Job job;
    Answer answer;
    std::unique_ptr<Config> config;  ///< of the traces
    std::optional<Model> model;      ///< with the port's own weights
    std::vector<std::unique_ptr<Trace>> traces;
  };

  Answer ask(const Job& job);
  /// Fills in the log and, unless the answer is done, the outcome. Returns whether it is.
  bool settle(CaseResult& result, const Job& job, const Answer& answer);
  void fail(CaseResult& result, const Job& job, const Answer& answer);

  Attempt attempt(const std::string& name, const Checkpoint& checkpoint,
                  std::vector<Sequence> sequences, std::vector<Step> steps = {});
  void judge(CaseResult& result, Attempt& attempt);
  /// Adds a trace's report to its case. False if that fails the case.
  bool weigh(CaseResult& result, const Report& report, const Job& job, const Answer& answer);
  void compare_with_twins(CaseResult& result, const Attempt& main, const Checkpoint& checkpoint,
                          ModelCase::Twin twin);
  void compare_with_repeats(CaseResult& result, const Attempt& main, const Checkpoint& checkpoint);
  void add_remarks(const Report& report, const std::string& fixture);
  void add_coverage(const Report& report);

  Driver& driver_;
  const CertifyOptions& options_;
  CheckOptions check_;
  Checkpoints checkpoints_;
  std::unique_ptr<Endpoint> endpoint_;
  bool has_heard_port_ = false;
  std::set<Path> passed_jobs_;
  std::vector<Path> spent_traces_;
  std::map<std::string, OwnWeights> own_weights_;  // by fixture
  std::map<std::string, std::string> not_ruled_out_;
  std::set<const Fault*> shown_in_area_;
  std::vector<BlindSpot> hidden_in_area_;
  std::set<std::string> warnings_;
};

}  // namespace step5::certify
