#pragma once

#include <map>

#include "ref_cpu/model/rows.hpp"

namespace step5 {

/// One use of an expert.
struct Assignment {
  Index row;
  Index slot;
};

/// The work of one expert.
struct ExpertBatch {
  Index expert;
  std::vector<Assignment> uses;
};

/// Sorts the slots of all rows by their expert, so that each expert is read once.
template <class Element>
std::vector<ExpertBatch> batches_by_expert(const Table<Element>& ids) {
  std::map<Index, std::vector<Assignment>> uses;
  for (Index row = 0; row < ids.size(); ++row) {
    for (Index slot = 0; slot < ids.width(); ++slot) {
      uses[static_cast<Index>(ids[row][slot])].push_back({row, slot});
    }
  }
  std::vector<ExpertBatch> batches;
  batches.reserve(uses.size());
  for (auto& [expert, list] : uses) batches.push_back({expert, std::move(list)});
  return batches;
}

/// The input of one use: all slots share a row that is only `width` wide.
template <class Element>
std::span<const Element> input_of(const Table<Element>& x, Assignment use, Index width) {
  return part(x[use.row], x.width() == width ? 0 : use.slot, width);
}

}  // namespace step5
