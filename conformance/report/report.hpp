// What `check` found, apart from how it is shown.
#pragma once

#include <optional>

#include "conformance/faults/catalogue.hpp"
#include "conformance/shards/shard.hpp"

namespace step5 {

constexpr int report_version = 1;

/// A quantity of the port's that was estimated from its rows, such as the factor on one head.
struct Measurement {
  std::string name;
  std::optional<Index> index;  ///< of the head or the expert
  double expected = 1;
  double found = 0;
  double uncertainty = 0;  ///< a standard error
};

/// A tap that is not conformant.
struct Finding {
  TapId id;
  std::string tap;  ///< as the trace spells it
  Verdict verdict = Verdict::wrong;
  std::vector<Verdict> possible;  ///< the verdict, and the worse ones that a gap leaves open
  Positions positions;            ///< the failing rows; for `summaries` these are regions
  std::vector<const Fault*> causes;
  std::vector<const Fault*> on_top_of;  ///< other faults, without which no cause fits
  bool is_non_finite = false;           ///< every failing row has a NaN or an infinity

  /// The worst element of the first failing row. For a choice, `expected` is an id that was left
  /// out and `found` one that was taken.
  std::vector<Index> element;
  double expected = 0;
  double found = 0;
  double bound = 0;
  std::string detail;  ///< the same in words

  double relative_error = 0;  ///< over the failing rows
  std::vector<std::string> pattern;
  std::vector<std::string> replayed_from;
  std::vector<Measurement> measured;
};

/// A tap's error beside the noise of a correct port. Shares are of what the gap adds to the tap.
struct NoiseLevels {
  static constexpr Index most_bins = 256;
  static constexpr double most_shown = 1e6;

  double noise = 0;  ///< the median row's, as a share
  double error = 0;  ///< the median row's, in units of its noise
  /// The worst row's error in those units, in equal ranges of positions; −1 where none was judged.
  std::vector<double> by_position;
  /// The least error that would have failed, as a share of each kind of part, and of one row.
  std::map<std::string, double> smallest_seen;
};

/// Any tap that was judged.
struct TapResult {
  TapId id;
  std::string tap;
  Verdict verdict = Verdict::exact;
  Index rows = 0;
  bool across_gap = false;  ///< some of its inputs were not in the trace
  double relative_error = 0;
  double share_differing = 0;  ///< elements that are not the correctly rounded value
  Index flips = 0;             ///< close choices that went the other way, and were accepted
  Index region_flips = 0;      ///< those among them that are of regions, not of experts
  /// What the port's own weights change in this tap, from the same inputs; relative to its size.
  std::optional<double> weight_error;
  std::optional<NoiseLevels> levels;  ///< if rows were judged against measured noise
};

/// Rows that were not judged, for lack of a weight.
struct SkippedTap {
  TapId id;
  std::string tap;
  Index rows = 0;
  std::string lacks;
};

/// How far a tensor of the port is from the model's, relative to its size.
struct WeightError {
  std::string tensor;
  double relative_error = 0;
  bool is_implausible =
      false;           ///< it, or one of its experts, is further off than quantising explains
  std::string detail;  ///< if it is implausible, such as "is off by 141%"
  const Fault* cause = nullptr;
};

/// Errors in a layer's output, each relative to its size.
struct LayerDrift {
  Index layer = 0;
  double own = 0;        ///< against the reference run from the port's input to this layer
  double inherited = 0;  ///< between that run and the reference run from the tokens
  double total = 0;
};

/// A catalogued fault that the trace cannot rule out.
struct BlindSpot {
  const Fault* fault = nullptr;
  std::string reason;
  std::vector<Tap> add;  ///< taps that would show it
  bool is_idle = false;  ///< it changes nothing in these rows
};

/// How far a check has come with ruling out a fault that the model can have.
struct FaultTrial {
  static constexpr Index max_tries = 4;

  const Fault* fault = nullptr;
  std::vector<Tap> add;  ///< taps that would show it
  Index tries = 0;
  bool ruled_out = false;
  bool behind_gap = false;
  bool lacks_weight = false;
  bool too_costly = false;  ///< late rows were left out
  /// Against measured noise, which has no limit on its tries.
  bool ruled_out_across_gap = false;
  bool idle_across_gap = false;  ///< it was tried there, and changed nothing
};

std::vector<BlindSpot> blind_spots_of(const std::vector<FaultTrial>& trials);

/// Carries on with the trials of later layers, as if one check had made them all.
void continue_trials(std::vector<FaultTrial>& trials, const std::vector<FaultTrial>& later);

/// What merging needs to know of a shard's report.
struct ReportPart {
  Shard shard;
  std::string fingerprint;
  std::vector<FaultTrial> trials;
};

struct Report {
  std::string model;
  std::string trace;
  Index tokens = 0;
  Index model_layers = 0;
  Verdict verdict = Verdict::exact;
  std::vector<Finding> findings;
  std::vector<TapResult> taps;
  std::vector<LayerDrift> drift;
  std::optional<std::vector<BlindSpot>> blind_spots;  ///< worked out unless the verdict is `wrong`
  std::vector<std::string> warnings;

  std::string profile;  ///< its name; empty for none
  std::vector<std::string> declared;
  std::string weights;  ///< the overlay's path; empty for none
  std::vector<WeightError> weight_errors;
  std::vector<SkippedTap> skipped;
  std::vector<std::string> missing_weights;
  std::optional<ReportPart> part;
  std::optional<Index> sample;  ///< the most rows of a layer that were judged, if not all
  /// The faults that the model can have; set with `blind_spots`.
  std::vector<const Fault*> applicable;
  /// A pass must also have ruled out this percentage of the wrong functions among them.
  Index required_coverage = 0;
  /// Which reading the trace follows, where more than one is conformant.
  std::vector<std::string> freedoms;

  /// The earliest finding of the verdict's class; null for `exact` and `conformant`.
  const Finding* first() const {
    const auto found = std::ranges::find(findings, verdict, &Finding::verdict);
    return found == findings.end() ? nullptr : &*found;
  }
};

/// Adds what can be said only of a whole check: its blind spots, and the last warnings.
void conclude(Report& report, const std::vector<FaultTrial>& trials);

struct WrongFunctions {
  Index ruled_out = 0;
  Index applicable = 0;
};

WrongFunctions wrong_functions(const Report& report);
bool has_required_coverage(const Report& report);
/// `required` is the worst verdict that passes.
bool passes(const Report& report, Verdict required);
/// Such as "only 3 of 37 wrong functions ruled out"; empty unless that is under half of them, or
/// less than is required.
std::string thin_coverage_text(const Report& report);

/// The inverse of json_report(), but for the coverage and the drift.
Report parse_json_report(std::string_view text, const std::string& origin);

// `required` is the worst verdict that passes.
std::string terminal_report(const Report& report, Verdict required, bool verbose);
std::string json_report(const Report& report, Verdict required);
std::string junit_report(const Report& report, Verdict required);
std::string html_report(const Report& report, Verdict required);

/// A section of that page; empty if no tap was judged against noise.
std::string noise_picture(const Report& report);

/// Such as "0-3, 7, 9-12", cut short after a few ranges.
std::string ranges_text(const Positions& positions);

std::vector<std::string_view> names_of(const std::vector<Tap>& taps);

/// The shard, the profile, the port's weights and what was skipped, in labelled lines. Empty if
/// there is none.
std::string terms_text(const Report& report, bool verbose);

/// For each kind of part, the least error that would have failed in every layer.
std::map<std::string, double> smallest_seen(const Report& report);
/// The same in a sentence; empty if no tap was judged against noise.
std::string sensitivity_text(const Report& report);

/// Such as "head 37 contributes 0.00 ± 0.01 of what it should", to the digits that are known.
std::string measurement_text(const Measurement& measured);

/// A finding in a few labelled lines: where, what, cause, fix.
std::string finding_text(const Finding& finding);
/// The tap's finding, or else its verdict.
std::string result_text(const Report& report, const TapResult& tap);

}  // namespace step5
