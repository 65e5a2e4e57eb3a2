#include "ref_cuda/engine/score_watch.hpp"

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/scalar/indexer.hpp"

namespace step5::cuda {
namespace {

constexpr std::uint64_t all_clear = ~std::uint64_t{0};

}  // namespace

ScoreWatch::ScoreWatch(const Stream& stream)
    : stream_(stream),
      word_(stream.allocate(chunk_bytes)),
      word_on_host_(stream.allocate_on_host(chunk_bytes)) {
  reset();
}

void ScoreWatch::reset() {
  if (may_be_set_) stream_.fill(word_, 0xFF, chunk_bytes);
  may_be_set_ = false;
  checks_.clear();
}

Alarm ScoreWatch::arm() {
  may_be_set_ = true;
  checks_.push_back(current_);
  return {word_.as<unsigned long long>(), checks_.size() - 1};
}

void ScoreWatch::raise(const std::string& model_name) {
  stream_.copy(word_on_host_, word_, chunk_bytes);
  stream_.wait();
  const std::uint64_t word = *word_on_host_.as<std::uint64_t>();
  may_be_set_ = word != all_clear;
  if (!may_be_set_) return;
  try {
    scalar::require_finite_score(canonical_nan(), static_cast<Index>(word & 0xFFFFFFFF));
  } catch (const InputError& error) {
    if (model_name.empty()) throw;
    throw InputError("{}: {}: {}", model_name, checks_.at(word >> 32).name(), error.what());
  }
}

}  // namespace step5::cuda
