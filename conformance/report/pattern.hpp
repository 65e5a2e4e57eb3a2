// Describes a failure: which element, which positions, heads, experts or columns.
#pragma once

#include "conformance/replay/judge.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

struct ParameterFit;  // conformance/faults/parameters.hpp

/// A finding with everything but its verdict and causes.
Finding describe(Replay& replay, NodeId node, const Judgement& failure);
/// The same for rows that the oracle did not replay.
Finding describe(const Evidence& evidence, NodeId node, const Judgement& failure);

// Parts of that, for any op.

/// `all` is the tally of every row.
std::string choice_detail(Tap tap, const RowScore& row, const Tally& all);
/// Whether the errors keep to some columns, or to some parts of a row, which have that name.
std::vector<std::string> column_notes(const Shape& row, const Judgement& failure,
                                      std::string_view part);
/// Another type, a factor, or no likeness at all. Empty for none of these.
std::string values_note(DType type, const Judgement& failure);

/// What a measurement calls the tap.
std::string_view part_name(Tap tap);
Measurement measurement_of(const ParameterFit& fit);

/// Whether the values have nothing to do with the expected ones.
bool is_unrelated(const Tally& tally);

}  // namespace step5
