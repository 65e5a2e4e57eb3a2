// Attention over a window or over listed regions.
#pragma once

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cuda/kernels/types.hpp"

namespace step5::cuda::kernels {

/// Each query sees the tokens of its listed regions, or a window if there are no lists.
struct Attention {
  Heads heads;
  RowPositions rows;
  Operand queries;  ///< a row for each head
  Operand keys;     ///< a row for each group, from position `first_key` on
  Operand values;
  Index first_key;
  Index window;
  const int* regions;  ///< [rows, groups, listed]
  Index listed;
  int region_bits;    ///< log2 of a region's tokens
  Index segments;     ///< no query has more
  const Bf16* gates;  ///< [rows, heads]; unless null, the op HeadGate is applied to the result
  Index key_count;    ///< positions in the history
};

void attend(const Queue& queue, const Attention& attention, Bf16* y);

/// Every query sees all `key_count` keys, and each head has keys of its own.
void attend_to_tile(const Queue& queue, const Attention& attention, Bf16* y);

/// The most scratch space that it cannot do without, for `rows` queries that each see at most
/// `keys_seen` keys.
Index attention_scratch_bytes(const Heads& heads, Index rows, Index keys_seen);

}  // namespace step5::cuda::kernels
