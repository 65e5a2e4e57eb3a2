// The products of a prefill at the release's sizes, alone and fused as the engine runs them.
#include <list>
#include <numeric>

#include "fixtures/draw.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/bench/cublas.hpp"
#include "ref_cuda/bench/drawn_matrices.hpp"
#include "ref_cuda/bench/drawn_tensors.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/timings.hpp"

namespace step5::cuda {
namespace {

class PrefillTimer {
 public:
  static constexpr Index rows = 4096;
  static constexpr Index hidden = 4096;
  static constexpr Index experts = 352;
  static constexpr Index slots = 8;

  /// The peer makes one call for all the projections.
  Timing dense(std::string_view name, Index inputs, const std::vector<Index>& outputs) const {
    const Index width = std::reduce(outputs.begin(), outputs.end());
    const DrawnMatrices weights(stream_, "weight", kernels::WeightFormat::bf16, {width, inputs});
    const Tensor x = drawn_tensor(stream_, "x", {0, rows}, inputs, DType::bf16);
    const Tensor y = allocate(stream_, x.places, width, DType::bf16);
    const auto projections = weights.cut(outputs, rows, y.bf16());
    const auto run = [&] { kernels::linear(stream_.queue(), cut_into(x, inputs), projections); };
    Timing timing{.work = fmt::format("{}, {}x{}, {} rows", name, width, inputs, rows),
                  .bytes = weights.matrix_bytes() + bytes_of(x) + bytes_of(y),
                  .operations = operations(y, inputs),
                  .peer = "cuBLAS"};

    run();
    const Rows given = some_rows_of(stream_, x);
    const Rows expected = cpu::evaluator()(Linear{weights.on_host().values}, {&given});
    for (Index first = 0; const Index count : outputs) {
      const Memory part = y.memory.from(rows * first * Index{sizeof(Bf16)});
      const Rows got = some_rows_of(stream_, {y.places, count, DType::bf16, part});
      for (Index row = 0; row < got.size(); ++row) {
        require_cpu_values(timing.work, got[row], expected[row].subspan(first, count));
      }
      first += count;
    }

    // The card slows down as it heats up, so the two take turns, and each keeps its best median.
    const auto* matrix = reinterpret_cast<const Bf16*>(weights.on_device().values.data);
    const auto peer = [&] { cublas_.linear(x.bf16(), matrix, rows, inputs, width, y.bf16()); };
    timing.seconds = timing.peer_seconds = std::numeric_limits<double>::quiet_NaN();
    for (int turn = 0; turn < 3; ++turn) {
      timing.seconds = std::fmin(timing.seconds, brief_seconds(run));
      if (cublas_) timing.peer_seconds = std::fmin(timing.peer_seconds, brief_seconds(peer));
    }
    return timing;
  }

  Timing router() const {
    const DrawnMatrices weights(stream_, "weight", kernels::WeightFormat::bf16, {experts, hidden});
    const Tensor x = drawn_tensor(stream_, "x", {0, rows}, hidden, DType::bf16);
    const Tensor y = allocate(stream_, x.places, experts, DType::f32);
    const auto run = [&] {
      kernels::router_logits(stream_.queue(), cut_into(x, hidden), weights.on_device(), y.f32());
    };
    Timing timing{.work = fmt::format("router, {} rows", rows),
                  .bytes = weights.matrix_bytes() + bytes_of(x) + bytes_of(y),
                  .operations = operations(y, hidden)};
    run();
    const Rows given = some_rows_of(stream_, x);
    require_cpu_values(timing.work, some_rows_of(stream_, y).values(),
                       cpu::evaluator()(RouterLogits{weights.on_host().values}, {&given}).values());
    timing.seconds = brief_seconds(run);
    return timing;
  }

  /// Gate and up share a token's input. Down has one for each use.
  Timing routed(std::string_view format_name, kernels::WeightFormat format, Index tokens,
                bool is_down) const {
    constexpr Index expert_width = 1536;
    const Index inputs = is_down ? expert_width : hidden;
    const Index outputs = is_down ? hidden : expert_width;
    const int per_input = is_down ? 1 : slots;
    const Tensor ids = skewed_ids(tokens);
    const Tensor x =
        drawn_tensor(stream_, "x", ids.places, slots / per_input * inputs, DType::bf16);
    Timing timing{.work = fmt::format("experts' {}, {}, {} rows", is_down ? "down" : "gate, up",
                                      format_name, tokens),
                  .bytes = bytes_of(x)};
    std::list<std::pair<DrawnMatrices, Tensor>> parts;
    std::vector<kernels::Projection> projections;
    for (int i = 0; i < (is_down ? 1 : 2); ++i) {
      const auto& [stack, y] = parts.emplace_back(
          DrawnMatrices(stream_, fmt::format("stack {}", i), format, {experts, outputs, inputs}),
          allocate(stream_, ids.places, slots * outputs, DType::bf16));
      projections.push_back({stack.on_device(), y.bf16()});
      timing.bytes += experts * stack.matrix_bytes() + bytes_of(y);
      timing.operations += operations(y, inputs);
    }
    const auto run = [&] {
      kernels::expert_linear(stream_.queue(), cut_into(x, inputs), {experts, ids.i32(), per_input},
                             projections);
    };
    run();
    const Rows given = some_rows_of(stream_, x);
    const Rows given_ids = some_rows_of(stream_, ids);
    for (const auto& [stack, y] : parts) {
      require_cpu_values(
          timing.work, some_rows_of(stream_, y).values(),
          cpu::evaluator()(ExpertLinear{stack.on_host()}, {&given, &given_ids}).values());
    }
    timing.seconds = brief_seconds(run);
    return timing;
  }

 private:
  static kernels::ProductInput cut_into(const Tensor& x, Index width) {
    return {{x.memory.as(), width * Index{sizeof(Bf16)}}, x.elements() / width, width};
  }

  static double operations(const Tensor& y, Index inputs) {
    return static_cast<double>(2 * y.elements() * inputs);
  }

  /// The first expert is used three times as often as the last.
  Tensor skewed_ids(Index tokens) const {
    Rows ids(position_range(0, tokens), slots);
    for (Index use = 0; use < tokens * slots; ++use) {
      const auto id = random_bits(1, use) % experts;
      const auto other = random_bits(2, use) % experts;
      ids.values()[use] = static_cast<float>(use % 2 == 0 ? id : std::min(id, other));
    }
    return upload(stream_, ids, DType::i32);
  }

  double brief_seconds(const std::function<void()>& run) const {
    return device_seconds(stream_, run, Cache::cold, 5);
  }

  Stream stream_{needs_emulation(Dot16::probed)};
  Cublas cublas_{stream_};
};

}  // namespace

std::vector<Timing> time_many_row_products() {
  const PrefillTimer timer;
  std::vector<Timing> timings{
      timer.dense("q", 4096, {12288}),
      timer.dense("k or v", 4096, {768}),
      timer.dense("g", 4096, {64}),
      timer.dense("indexer's q", 4096, {4096}),
      timer.dense("indexer's k or z", 4096, {256}),
      timer.dense("indexer's w", 4096, {16}),
      timer.dense("q, k, v, g", 4096, {12288, 768, 768, 64}),
      timer.dense("q, k, v, g and indexer", 4096, {12288, 768, 768, 64, 4096, 256, 256, 16}),
      timer.dense("o", 12288, {4096}),
      timer.dense("dense gate or up", 4096, {13824}),
      timer.dense("dense gate, up", 4096, {13824, 13824}),
      timer.dense("dense down", 13824, {4096}),
      timer.dense("shared gate or up", 4096, {1536}),
      timer.dense("shared gate, up", 4096, {1536, 1536}),
      timer.dense("shared down", 1536, {4096}),
      timer.dense("head", 4096, {128896}),
      timer.router()};
  using enum kernels::WeightFormat;
  for (const bool is_down : {false, true}) {
    timings.push_back(timer.routed("BF16", bf16, PrefillTimer::rows, is_down));
    timings.push_back(timer.routed("NVFP4", nvfp4, PrefillTimer::rows, is_down));
    timings.push_back(timer.routed("FP8", e4m3, PrefillTimer::rows, is_down));
    timings.push_back(timer.routed("FP8", e4m3, 8 * PrefillTimer::rows, is_down));
  }
  return timings;
}

}  // namespace step5::cuda
