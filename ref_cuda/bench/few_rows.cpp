// The products of a decode step at the release's sizes, fused as the engine runs them.
#include <list>
#include <numeric>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/bench/cublas.hpp"
#include "ref_cuda/bench/drawn_matrices.hpp"
#include "ref_cuda/bench/stopwatch.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/memory/tensor.hpp"
#include "ref_cuda/timings.hpp"

namespace step5::cuda {
namespace {

using kernels::WeightFormat;

/// Projections of one input.
struct DecodeProduct {
  const char* name;
  Index inputs;
  std::vector<Index> outputs;

  Index all_outputs() const { return std::reduce(outputs.begin(), outputs.end()); }
};

class DecodeTimer {
 public:
  std::vector<Timing> timings;

  /// The peer makes one call for all the projections.
  void time_dense(const DecodeProduct& product, WeightFormat format, const Positions& row_counts) {
    const DrawnMatrices weights(stream_, "weight", format, {product.all_outputs(), product.inputs});
    const Tensor x = drawn_input(row_counts.back(), product.inputs);
    Positions last_rows = row_counts;
    for (Index& row : last_rows) --row;
    const Rows checked = download(stream_, x).select(last_rows);
    const Rows expected = cpu::evaluator()(Linear{weights.on_host().values}, {&checked});

    for (const Index rows : row_counts) {
      const Tensor y = allocate(stream_, {0, 1}, rows * expected.width(), DType::bf16);
      const auto projections = weights.cut(product.outputs, rows, y.bf16());
      const auto run = [&] { kernels::linear(stream_.queue(), input_of(x, rows), projections); };
      Timing& timing = add(product, format, rows, weights.matrix_bytes(), run);
      const Rows got = download(stream_, y);
      Index done = 0;
      for (const Index outputs : product.outputs) {
        require_same(got[0].subspan(rows * done + (rows - 1) * outputs, outputs),
                     expected.at(rows - 1).subspan(done, outputs));
        done += outputs;
      }
      timing.seconds = seconds_of(run);
      if (format != WeightFormat::bf16) continue;
      const auto* matrix = reinterpret_cast<const Bf16*>(weights.on_device().values.data);
      timing.peer = "cuBLAS";
      timing.peer_seconds = !cublas_ ? std::numeric_limits<double>::quiet_NaN() : seconds_of([&] {
        cublas_.linear(x.bf16(), matrix, rows, product.inputs, expected.width(), y.bf16());
      });
    }
  }

  void time_router(const DecodeProduct& product) {
    const DrawnMatrices weights(stream_, "weight", WeightFormat::bf16, {experts, product.inputs});
    const Tensor x = drawn_input(1, product.inputs);
    const Tensor y = allocate(stream_, x.places, experts, DType::f32);
    const auto run = [&] {
      kernels::router_logits(stream_.queue(), input_of(x, 1), weights.on_device(), y.f32());
    };
    Timing& timing = add(product, WeightFormat::bf16, 1, weights.matrix_bytes(), run);
    const Rows given = download(stream_, x);
    require_same(download(stream_, y)[0],
                 cpu::evaluator()(RouterLogits{weights.on_host().values}, {&given})[0]);
    timing.seconds = seconds_of(run);
  }

  /// One token. With one projection, each use has an input of its own.
  void time_experts(const DecodeProduct& product, WeightFormat format) {
    Rows ids({0}, 8);
    for (Index use = 0; use < ids.width(); ++use) ids[0][use] = static_cast<float>(use * 43 + 5);
    const Index rows = product.outputs.size() == 1 ? ids.width() : 1;
    const Tensor x = drawn_input(1, rows * product.inputs);
    const Tensor device_ids = upload(stream_, ids, DType::i32);
    std::list<DrawnMatrices> stacks;
    std::vector<Tensor> ys;
    std::vector<kernels::Projection> projections;
    double bytes = 0;
    for (const Index outputs : product.outputs) {
      const DrawnMatrices& stack =
          stacks.emplace_back(stream_, fmt::format("stack {}", ys.size()), format,
                              Shape{experts, outputs, product.inputs});
      ys.push_back(allocate(stream_, x.places, ids.width() * outputs, DType::bf16));
      projections.push_back({stack.on_device(), ys.back().bf16()});
      bytes += static_cast<double>(ids.width()) * stack.matrix_bytes();
    }
    const auto run = [&] {
      kernels::expert_linear(
          stream_.queue(), {{x.memory.as(), x.row_bytes() / rows}, rows, product.inputs},
          {experts, device_ids.i32(), static_cast<int>(ids.width() / rows)}, projections);
    };
    Timing& timing = add(product, format, 1, bytes, run);
    const Rows given = download(stream_, x);
    for (auto y = ys.begin(); const DrawnMatrices& stack : stacks) {
      require_same(download(stream_, *y++)[0],
                   cpu::evaluator()(ExpertLinear{stack.on_host()}, {&given, &ids})[0]);
    }
    timing.seconds = seconds_of(run);
  }

  static constexpr Index experts = 352;

 private:
  Tensor drawn_input(Index rows, Index width) const {
    return {{0, rows}, width, DType::bf16, drawn(stream_, "x", DType::bf16, rows * width)};
  }

  static kernels::ProductInput input_of(const Tensor& x, Index rows) {
    return {{x.memory.as(), x.row_bytes()}, rows, x.width};
  }

  /// Begins a line, and runs its work once.
  Timing& add(const DecodeProduct& product, WeightFormat format, Index rows, double bytes,
              const std::function<void()>& run) {
    constexpr std::array format_names{"BF16", "FP8", "NVFP4"};
    run();
    return timings.emplace_back(Timing{
        .work = fmt::format("{}, {}, {} {}", product.name, format_names[static_cast<int>(format)],
                            rows, rows == 1 ? "row" : "rows"),
        .bytes = bytes});
  }

  void require_same(std::span<const float> got, std::span<const float> expected) const {
    if (std::ranges::equal(got, expected)) return;
    throw EnvironmentError("{}: the values are not those of the cpu back end", timings.back().work);
  }

  /// These are so short that the clock's steps show, so they are repeated more than most.
  double seconds_of(const std::function<void()>& run) const {
    return device_seconds(stream_, run, Cache::cold, 31);
  }

  Stream stream_{needs_emulation(Dot16::probed)};
  Cublas cublas_{stream_};
};

}  // namespace

std::vector<Timing> time_few_row_products() {
  const std::vector<DecodeProduct> layer{
      {"q, k, v, g", 4096, {12288, 768, 768, 64}},
      {"q, k, v, g and indexer", 4096, {12288, 768, 768, 64, 4096, 256, 256, 16}},
      {"o", 12288, {4096}},
      {"dense gate, up", 4096, {13824, 13824}},
      {"dense down", 13824, {4096}},
      {"shared gate, up", 4096, {1536, 1536}},
      {"shared down", 1536, {4096}}};
  DecodeTimer timer;
  for (const DecodeProduct& product : layer)
    timer.time_dense(product, WeightFormat::bf16, {1, 4, 16});
  timer.time_dense({"head", 4096, {128896}}, WeightFormat::bf16, {1, 4, 16});
  for (const DecodeProduct& product : layer) timer.time_dense(product, WeightFormat::nvfp4, {1});
  timer.time_router({"router", 4096, {DecodeTimer::experts}});
  for (const WeightFormat format : {WeightFormat::e4m3, WeightFormat::nvfp4}) {
    timer.time_experts({"experts' gate, up", 4096, {1536, 1536}}, format);
    timer.time_experts({"experts' down", 1536, {4096}}, format);
  }
  return timer.timings;
}

}  // namespace step5::cuda
