// Every threshold by which a gap is judged. docs/gaps.md explains the tests, and docs/faults.md
// has the false alarms that were measured.
//
// The rates below are for a correct port, over a whole trace of 92 layers and 4,400 tokens. They
// suppose Gaussian noise no larger than the reruns', which take every freedom at its full size.
// Together they stay under 1 in 10,000.
#pragma once

#include <cmath>

#include "ref_cpu/base/index.hpp"

namespace step5::noise::limits {

// Size

/// The median of error / noise that `rows` consecutive rows may reach. Two correct runs differ by
/// up to 1.3 times what two others do. A row's ratio scatters by about 1 / √(2 · its independent
/// errors), so the second term is 7 deviations even for a row that has only 4 of them: under 1e-5
/// for the 600,000 runs of a trace. Rows with fewer are left to the second look.
inline double size(Index rows) { return 1.3 + 2.5 / std::sqrt(static_cast<double>(rows)); }

/// The noise is at least this share of a step of the working type, relative to the row. Reruns can
/// agree to the bit by chance, in a short gap or a narrow model.
constexpr float least_noise = 0.25F;

/// A row may be as far off as `size(1)` times this share of what all close choices could change,
/// where they cannot be followed.
constexpr float doubt_share = 0.5F;

/// A row that is further off than a row of zeros fails, if its noise is under this share of it.
constexpr double related_noise = 0.5;

/// Elements count less from this multiple of the geometric mean on, which is 4.2 deviations.
constexpr float element_cap = 8;

/// Rows that fail by size are measured again with this many reruns, whose FP32 errors are boosted,
/// and the worst of those is their noise. One rare rounding is then no reason to fail.
constexpr Index second_look_reruns = 12;
constexpr float second_look_boost = 4;
/// It is left out when this many rows are beyond `size(1)`, and are most of those that fail.
constexpr Index overwhelming_rows = 8;

// Direction

/// Standard errors. A trace has 45,000 parts and faults, and each passes this 8 times in 10^11.
constexpr double deviations = 6.5;

/// Student's t with so many samples reaches as far as that at about this multiple of it.
inline double widening(double samples) { return 1 + 14 / samples; }

/// No factor counts that rounding one shared constant to BF16 could cause.
constexpr double precision_factor = 0x1p-8;

/// The port has a fault if this much of its effect is there. Quantised inputs can hide the rest.
constexpr double least_fault_share = 0.25;

/// A fault whose effect is there by the first of these must also be nearer to the port than the
/// correct function is, by the second. A correct port reaches both under 3 times in 10^7, and only
/// where the fault hardly shows; a trace has some 100 such tests.
constexpr double hint_deviations = 2;
constexpr double likeness_deviations = 5;

/// A fault is ruled out when half its effect would have been `deviations` from none.
constexpr double ruled_out_error = 0.5 / deviations;

// Choices

/// Each of two scores may be off by this many deviations: 6.4 deviations of their difference.
constexpr float score_deviations = 4.5F;

/// Or by this many times what any rerun was, where one rounding outweighs the rest.
constexpr float beyond_furthest = 1.5F;

/// A score's noise is at least this share of the scores' spread: BF16's rounding of the inputs.
constexpr float least_score_noise = 0x1p-9F;

/// The close choices that may go the other way, if the reruns' do so `expected` times. Their count
/// is Poisson, and so is the estimate.
inline double flips(double expected) { return 2 * expected + 6 * std::sqrt(expected + 1); }

/// A zero from ReLU stays zero, and so is held to the tie rule, if it does in every rerun and its
/// matches are this many deviations from zero. The second look's are over twice as large.
inline float firm_zero_deviations(Index reruns) { return reruns < second_look_reruns ? 5 : 2; }

/// The port has a fault if its choices are e^this times as likely with it, and the fault is ruled
/// out in the opposite case. The logarithm of that ratio is about normal, with a variance of twice
/// its mean, so a correct port passes t at most as often as √(2t) deviations: 7 times in 10^8 at 92
/// layers. Such a trace has 500 of these tests, and few of them are near that worst case.
inline double choice_evidence(Index layers) { return 9.5 + std::log(static_cast<double>(layers)); }
/// A flip that moves a row by less than this many times its noise tells nothing.
constexpr double visible_flip = 1;
/// A flip may be followed wrongly, so no one contest counts for more.
constexpr double most_of_one_contest = 6;
/// Matches the normal curve of noise that is 1.15 times the measured one.
constexpr double logistic_slope = 1.5;

// Precisions that were not declared

/// The roughness of a port that rounds everything to BF16 somewhere else; of one that also keeps
/// partial sums in BF16, or has 8-bit integer inputs; and of one with 4-bit inputs and caches.
constexpr float least_roughness = 0x1p-8F;
constexpr float roughness_of_roundings = 0x1p-7F;
constexpr float most_roughness = 0x1p-3F;
/// That which stands for BF16 scores, in a port whose error lies in attention's scores alone.
constexpr float roughness_of_scores = 0x1p-9F;

/// A quantiser's effect is in the error if they correlate this well in rows of this width: by 5
/// deviations, of which some 400 unrelated quantisers reach 3. Rows share values, so count as one.
inline double quantiser_correlation(double width) { return std::max(0.2, 5 / std::sqrt(width)); }

// Causes

/// A cause must leave no more than noise, and at most this share of the error.
constexpr double error_left = 0.85;
/// The same in a port that has undeclared noise too, where more would pass.
constexpr double error_left_if_rough = 0.2;

}  // namespace step5::noise::limits
