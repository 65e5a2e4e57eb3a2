#include "ref_cuda/engine/score_watch.hpp"

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/scalar/indexer.hpp"

namespace step5::cuda {
namespace {

constexpr std::uint64_t all_clear = ~std::uint64_t{0};

}  // namespace

ScoreWatch::ScoreWatch(const Stream& stream)
    : stream_(stream), word_(stream.allocate(sizeof all_clear)) {
  reset();
}

void ScoreWatch::reset() {
  stream_.fill(word_, 0xFF, sizeof all_clear);
  checks_.clear();
}

Alarm ScoreWatch::arm() {
  checks_.push_back(current_);
  return {word_.as<unsigned long long>(), checks_.size() - 1};
}

void ScoreWatch::raise(const std::string& model_name) const {
  std::uint64_t word = all_clear;
  stream_.read(word_, std::as_writable_bytes(std::span(&word, 1)));
  if (word == all_clear) return;
  try {
    scalar::require_finite_score(canonical_nan(), static_cast<Index>(word & 0xFFFFFFFF));
  } catch (const InputError& error) {
    if (model_name.empty()) throw;
    throw InputError("{}: {}: {}", model_name, checks_.at(word >> 32).name(), error.what());
  }
}

}  // namespace step5::cuda
