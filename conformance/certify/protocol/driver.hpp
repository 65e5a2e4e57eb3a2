// Gives a port its jobs, and tells an answer from the ways of giving none.
#pragma once

#include <memory>

#include "conformance/certify/protocol/interrupts.hpp"
#include "conformance/certify/protocol/job.hpp"
#include "conformance/certify/protocol/process.hpp"
#include "ref_cpu/base/locked_folder.hpp"

namespace step5::certify {

class Log;

/// For each job, the start of its process included. Both zero mean no limit.
struct TimeLimit {
  double seconds = 600;
  double seconds_per_token = 1;

  double for_tokens(Index tokens) const { return seconds + seconds_per_token * double(tokens); }
};

enum class Failure { failed, crash, timeout, garbage, stale, interrupted };

std::string_view name_of(Failure failure);

struct Answer {
  Reply reply;
  std::optional<Failure> failure;
  std::string detail;  ///< what went wrong, or the reason for a refusal
  Path log;
  std::string log_tail;
  double seconds = 0;

  bool is_done() const { return !failure && reply.status == Reply::Status::done; }
  bool is_unsupported() const { return !failure && reply.status == Reply::Status::unsupported; }
};

class Driver {
 public:
  /// Keeps `jobs/` and `logs/` in `folder`, and removes an earlier run's results. An InputError if
  /// the command cannot be run, the folder is in use, or someone else's files would be lost.
  Driver(CommandLine command, const Path& folder, TimeLimit limit);

  const CommandLine& command() const { return command_; }
  const Path& folder() const { return folder_; }
  TimeLimit limit() const { return limit_; }
  bool is_interrupted() const { return interrupts_.arrived(); }
  /// From all replies so far.
  const std::map<std::string, std::string>& versions() const { return versions_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  /// A job with its id and a new folder. `name` must be fit for a file.
  Job new_job(std::string kind, std::string_view name);
  /// A job of the kind `model`, or of the one for its part of the model; for several sequences
  /// `batch`; and with steps `schedule`.
  Job new_job(std::string_view name, const Path& model, std::string_view experts,
              std::vector<Sequence> sequences, std::vector<Step> steps = {});

  Answer run(const Job& job);
  /// Marks an answer whose output proved unusable, and ends the process that gave it.
  void reject(Answer& answer, Failure failure, std::string detail);
  /// Asks a waiting process to exit, so that the next job gets a new one.
  void dismiss();

 private:
  Answer await(const Job& job, Log& log);

  CommandLine command_;
  Path folder_;
  TimeLimit limit_;
  std::optional<LockedFolder> lock_;
  Interrupts interrupts_;
  std::unique_ptr<Process> process_;
  Index jobs_ = 0;
  std::map<std::string, std::string> versions_;
  std::vector<std::string> warnings_;
};

}  // namespace step5::certify
