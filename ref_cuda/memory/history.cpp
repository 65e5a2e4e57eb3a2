#include "ref_cuda/memory/history.hpp"

namespace step5::cuda {

Tensor History::extend(const Stream& stream, const Places& places, Index width, DType type,
                       Keeping keeping) {
  const Index row_bytes = width * size_of(type);
  const Index kept = std::clamp<Index>(places.first() - keeping.earliest, 0, rows_.rows());
  const Index total = kept + places.size();

  Memory memory = rows_.memory.from((rows_.rows() - kept) * row_bytes);
  if (places.size() > spare_rows_ || keeping.on_host != on_host_) {
    const Index capacity =
        keeping.expected_rows >= total ? keeping.expected_rows : total + spare_rows;
    const Memory larger = keeping.on_host ? stream.allocate_on_host(capacity * row_bytes)
                                          : stream.allocate(capacity * row_bytes);
    stream.copy(larger, memory, kept * row_bytes);
    memory = larger;
    spare_rows_ = capacity - total;
    on_host_ = keeping.on_host;
  } else {
    spare_rows_ -= places.size();
  }
  rows_ = {Places(places.first() - kept, total), width, type, memory};
  return {places, width, type, memory.from(kept * row_bytes)};
}

void History::append(const Stream& stream, const Tensor& latest, Keeping keeping) {
  if (latest.rows() == 0) return;
  const Tensor end = extend(stream, latest.places, latest.width, latest.type, keeping);
  stream.copy(end.memory, latest.memory, latest.rows() * latest.row_bytes());
}

void History::drop_from(Index position) {
  const Index kept = std::clamp<Index>(position - rows_.places.first(), 0, rows_.rows());
  spare_rows_ += rows_.rows() - kept;
  rows_.places = Places(rows_.places.first(), kept);
}

void History::unshare(const Stream& stream) {
  const Index bytes = rows_.rows() * rows_.row_bytes();
  const Memory own = on_host_ ? stream.allocate_on_host(bytes) : stream.allocate(bytes);
  stream.copy(own, rows_.memory, bytes);
  rows_.memory = own;
  spare_rows_ = 0;
}

}  // namespace step5::cuda
