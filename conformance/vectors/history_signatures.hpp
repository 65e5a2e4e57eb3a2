// What the indexer's ops and attention take and give. signatures.cpp has the other ops.
#pragma once

#include "conformance/vectors/task.hpp"

namespace step5::vectors {

Task summarize_task(Operands& in);
Task region_scores_task(Operands& in);
Task select_regions_task(Operands& in);
Task score_and_select_task(Operands& in);
Task sliding_attention_task(Operands& in);
Task sparse_attention_task(Operands& in);

}  // namespace step5::vectors
