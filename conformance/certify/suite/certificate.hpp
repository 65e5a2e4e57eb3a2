// What `certify` found, apart from how it is shown.
#pragma once

#include "conformance/certify/protocol/driver.hpp"
#include "conformance/certify/suite/areas.hpp"
#include "conformance/certify/suite/checkpoints.hpp"
#include "conformance/profile/profile.hpp"
#include "conformance/report/report.hpp"

namespace step5::certify {

struct CaseResult {
  /// `incomplete`: nothing failed, but the trace lacks too much to pass on.
  enum class Status { passed, failed, unsupported, incomplete, not_run };

  std::string name;
  Status status = Status::not_run;
  std::optional<Verdict> verdict;  ///< if the port answered
  std::optional<Failure> failure;  ///< if it failed to
  std::string detail;              ///< one line
  std::string evidence;            ///< the findings, in several
  std::optional<Finding> first;
  std::string fixture;
  std::set<Tap> missing_taps;
  double port_seconds = 0;

  // Of the job that settled the case. Paths start at the certificate's folder.
  Path log;
  std::string log_tail;  ///< only of a failed case
  Path job;              ///< kept only for a failed case

  /// The verdict, the failure or the status, whichever says most.
  std::string_view label() const;
};

struct AreaResult {
  enum class Status { certified, not_certified, failed };

  const Area* area = nullptr;
  std::vector<CaseResult> cases;
  /// Optional cases that the port refused, and those above the tier.
  std::vector<CaseResult> left_out;

  Status status() const;
  /// The worst among the cases that were judged.
  std::optional<Verdict> verdict() const;
  /// The first case that failed, or else the first that did not pass. Null if all passed.
  const CaseResult* obstacle() const;
  /// Such as "9 of 10 passed; long-513: unsupported: no memory".
  std::string summary() const;
};

/// The overlay that the port named for a fixture.
struct OwnWeights {
  FixtureRecord files;
  WeightError furthest;  ///< from the fixture's, among the tensors that were read
};

enum class LongContexts { not_tried, correct, refused, imprecise, silently_wrong, no_answer };

/// Something of which a certificate says nothing.
struct Omission {
  std::string what;
  std::string reason;
};

struct Certificate {
  Subject subject = Subject::port;
  CommandLine command;
  std::string date;
  std::map<std::string, std::string> port_versions;
  Seed seed = default_seed;
  bool real_widths = false;
  Profile profile;
  std::string tokenizer;

  Verdict required = Verdict::conformant;
  Tier required_tier = Tier::none;
  std::set<std::string> required_areas;

  std::vector<AreaResult> areas;
  std::vector<FixtureRecord> fixtures;
  std::vector<OwnWeights> own_weights;
  /// Each catalogued fault that might not have shown, and why.
  std::map<std::string, std::string> not_ruled_out;
  std::vector<std::string> warnings;
  bool interrupted = false;

  std::optional<Verdict> verdict() const;
  Tier tier() const;
  LongContexts long_contexts() const;
  /// Those that some answer left out.
  std::vector<Tap> missing_taps() const;
  std::vector<Omission> not_exercised() const;
  /// Why the certificate does not pass; empty if it does.
  std::string shortfall() const;
  bool passed() const { return shortfall().empty(); }
};

std::string_view name_of(CaseResult::Status status);
std::string_view name_of(AreaResult::Status status);
std::string_view name_of(LongContexts answer);
/// As a sentence about the port.
std::string_view describe(LongContexts answer);

/// Such as "PASS: exact; tier sparse, past 4,104 tokens".
std::string headline(const Certificate& certificate);
/// The area's line of the table on a terminal.
std::string area_line(const AreaResult& result);
/// What follows that table. `folder` is where the jobs and logs are, here and below.
std::string closing_text(const Certificate& certificate, const Path& folder);

std::string certificate_json(const Certificate& certificate);
std::string certificate_junit(const Certificate& certificate);
std::string certificate_html(const Certificate& certificate, const Path& folder);

}  // namespace step5::certify
