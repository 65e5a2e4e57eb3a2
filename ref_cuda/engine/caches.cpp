#include "ref_cuda/engine/caches.hpp"

namespace step5::cuda {

History::Keeping Caches::keeping(const CachedTap& history, const Places& latest) const {
  if (history.reach.kind != Reach::Kind::everything) {
    return {history.reach.earliest(latest.first())};
  }
  // Every query reads all summaries, and only a few of the keys and values.
  if (history.tap.tap == Tap::summaries) return {0, plan_.tokens / history.tokens_per_row};
  return {0, plan_.tokens, plan_.caches_on_host};
}

void Caches::cut(Index position) {
  for (auto& [id, history] : histories_) history.drop_from(row_count(config_, id, position));
}

Caches::Histories Caches::copy_of(Histories histories) const {
  for (auto& [id, history] : histories) history.unshare(stream_);
  return histories;
}

void Caches::set(const Histories& saved) {
  clear();  // first, to make room
  histories_ = copy_of(saved);
}

std::optional<Tensor> Caches::reserve(const CachedTap& history, const Places& places, Index width) {
  const History::Keeping kept = keeping(history, places);
  if (kept.on_host || width * size_of(DType::bf16) % chunk_bytes != 0) return std::nullopt;
  return histories_[history.tap].extend(stream_, places, width, DType::bf16, kept);
}

void Caches::append(const CachedTap& history, const Tensor& latest) {
  histories_[history.tap].append(stream_, latest, keeping(history, latest.places));
  if (!plan_.caches_on_host) return;
  Index bytes = 0;
  for (const auto& [tap, cache] : histories_) {
    if (cache.on_host()) bytes += cache.rows().rows() * cache.rows().row_bytes();
  }
  peak_host_bytes_ = std::max(peak_host_bytes_, bytes);
}

// Kernels can gather keys from the host. For many queries, one copy of all of them moves less.
Tensor Caches::read(const CachedTap& history, Index queries) {
  const History& cache = histories_[history.tap];
  Tensor rows = cache.rows();
  if (!cache.on_host()) return rows;
  const Index bytes = rows.rows() * rows.row_bytes();
  const Index selected = (config_.indexer.topk + 1) * config_.indexer.region;
  const Index gathered = queries * (selected > 0 ? std::min(rows.rows(), selected) : rows.rows());
  if (gathered > 2 * rows.rows() && bytes + plan_.working_bytes <= stream_.pool().room()) {
    rows.memory = stream_.allocate(bytes);
    stream_.copy(rows.memory, cache.rows().memory, bytes);
  }
  return rows;
}

}  // namespace step5::cuda
