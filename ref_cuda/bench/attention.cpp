// Attention at the release's sizes, with the head gate.
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/bench/drawn_tensors.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/engine/device_ops.hpp"
#include "ref_cuda/timings.hpp"

namespace step5::cuda {
namespace {

constexpr Heads timed_heads{64, 4, 192};

/// The last `rows` queries of `tokens`.
class AttentionTrial {
 public:
  AttentionTrial(DeviceOps& ops, std::string work, Index rows, Index tokens)
      : ops_(ops),
        work_(std::move(work)),
        q_(draw("q", Places(tokens - rows, rows), timed_heads.count * timed_heads.dim)),
        gates_(draw("gates", q_.places, timed_heads.count)),
        keys_(draw("k", Places(0, tokens), timed_heads.groups * timed_heads.dim)),
        values_(draw("v", keys_.places, keys_.width)) {}

  Timing over_window(Index window) const {
    return measure(SlidingAttention{timed_heads, window},
                   [&](Index position) { return std::min(position + 1, window); });
  }

  /// Every query chooses at random, which is the worst case for sharing keys.
  Timing over_regions() const {
    const IndexerConfig indexer{.heads = timed_heads, .region = 8, .topk = 512};
    const Index scores = timed_heads.groups * (keys_.rows() / indexer.region);
    const Tensor regions =
        ops_(SelectRegions{indexer}, draw("scores", q_.places, scores, DType::f32));
    const auto seen = [&](Index position) {
      return std::min(position, indexer.topk * indexer.region + position % indexer.region) + 1;
    };
    return measure(SparseAttention{timed_heads, indexer.region}, seen, regions);
  }

 private:
  Tensor draw(std::string_view name, const Places& places, Index width,
              DType type = DType::bf16) const {
    return drawn_tensor(ops_.stream(), name, places, width, type);
  }

  template <class AnyOp, class... Lists>
  Timing measure(const AnyOp& op, const std::function<Index(Index position)>& keys_seen,
                 const Lists&... lists) const {
    const Stream& stream = ops_.stream();
    const auto attend = [&] { return ops_.gated(op, q_, keys_, values_, lists..., gates_); };
    const auto on_cpu = [](const Op& any, const auto&... inputs) {
      return cpu::evaluator()(any, {&inputs...});
    };
    const Rows heads = on_cpu(op, some_rows_of(stream, q_), download(stream, keys_),
                              download(stream, values_), some_rows_of(stream, lists)...);
    const Rows expected = on_cpu(HeadGate{}, heads, some_rows_of(stream, gates_));
    require_cpu_values(work_, some_rows_of(stream, attend()).values(), expected.values());

    Index pairs = 0;
    for (const Index position : q_.places.on_host()) pairs += keys_seen(position);
    const Index history_bytes = 2 * std::min(pairs, keys_.rows()) * keys_.row_bytes();
    return {.work = work_,
            .seconds = device_seconds(stream, attend),
            .bytes = 2 * bytes_of(q_) + static_cast<double>(history_bytes) +
                     (bytes_of(gates_) + ... + bytes_of(lists)),
            .operations = static_cast<double>(4 * pairs * q_.width)};
  }

  DeviceOps& ops_;
  std::string work_;
  Tensor q_, gates_, keys_, values_;
};

}  // namespace

std::vector<Timing> time_attention() {
  DeviceOps ops(needs_emulation(Dot16::probed));
  const auto trial = [&](const char* work, Index rows, Index tokens) {
    return AttentionTrial(ops, work, rows, tokens);
  };
  return {trial(causal_attention_work, 4096, 4096).over_window(4096),
          trial("attention, 4096 tokens, window of 512", 4096, 4096).over_window(512),
          trial(sparse_prefill_work, 32768, 32768).over_regions(),
          trial("attention, one query, window of 512", 1, 4097).over_window(512),
          trial("attention, one query at 4096 tokens", 1, 4097).over_regions(),
          trial(sparse_query_work, 1, 32769).over_regions()};
}

}  // namespace step5::cuda
