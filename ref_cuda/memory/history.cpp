#include "ref_cuda/memory/history.hpp"

namespace step5::cuda {
namespace {

/// Growing by a share keeps the cost of moving constant for each row.
Index spare_for(Index rows) { return rows / 4 + 64; }

}  // namespace

void History::append(const Stream& stream, const Tensor& latest, Index earliest) {
  if (latest.rows() == 0) return;
  const Index row_bytes = latest.row_bytes();
  const Index kept = std::clamp<Index>(latest.places.first() - earliest, 0, rows_.rows());
  const Index total = kept + latest.rows();

  Memory memory = rows_.memory.from((rows_.rows() - kept) * row_bytes);
  if (latest.rows() > spare_rows_) {
    const Memory larger = stream.allocate((total + spare_for(total)) * row_bytes);
    stream.copy(larger, memory, kept * row_bytes);
    memory = larger;
    spare_rows_ = spare_for(total);
  } else {
    spare_rows_ -= latest.rows();
  }
  stream.copy(memory.from(kept * row_bytes), latest.memory, latest.rows() * row_bytes);
  rows_ = {Places(latest.places.first() - kept, total), latest.width, latest.type, memory};
}

}  // namespace step5::cuda
