#include "tools/bench/bench.hpp"

#include <chrono>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/dot16.hpp"
#include "ref_cpu/formats/nvfp4.hpp"
#include "ref_cpu/vector/product.hpp"
#include "ref_cuda/cuda.hpp"
#include "tools/converter/quantizer.hpp"

namespace step5::bench {

void eigen_product(const float* x, const float* w, float* y, Index rows, Index outputs,
                   Index inputs);

namespace {

constexpr int repeats = 9;

bool peer_can_run() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return true;
#endif
}

void measure_product(Index rows, Index outputs, Index inputs, std::vector<Measurement>& results) {
  const Matrix w =
      draw_matrix(distribution(default_seed, "w", 0, 1), DType::bf16, inputs, 0, outputs);
  const std::vector<float> w_floats = w.floats();
  const std::vector<float> x =
      draw_matrix(distribution(default_seed, "x", 0, 1), DType::bf16, inputs, 0, rows).floats();
  const double work = static_cast<double>(rows * outputs * inputs) / 1e9;
  std::vector<float> y(rows * outputs);
  const double peer = !peer_can_run() ? NAN : work / median_seconds(repeats, [&] {
                                                eigen_product(x.data(), w_floats.data(), y.data(),
                                                              rows, outputs, inputs);
                                              });

  for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
    const auto multiply = [&] { y = cpu::multiply(*kernel, cpu::PackedRows(x, inputs), w); };
    multiply();
    for (Index n = 0; n < outputs; ++n) {
      const Index row = n % rows;
      if (y[row * outputs + n] == chain(&x[row * inputs], &w_floats[n * inputs], inputs)) continue;
      throw EnvironmentError("the {} kernel's bits are not the scalar reference's", kernel->name);
    }
    results.push_back(
        {fmt::format("cpu {}, {}x{}x{}, one core", kernel->name, rows, inputs, outputs),
         "G multiply-adds/s", work / median_seconds(repeats, multiply), "Eigen FP32", peer});
  }
}

Measurement measure_conversion(const ExpertStack& stack) {
  const converter::Target target{{stack.values, stack.scales}, {}};
  std::vector<std::byte> first_codes;
  const auto convert = [&] {
    converter::Quantizer({[](const std::string& name) { return name; }, [](Index) {}})
        .quantize(target, [&](const std::string& name, std::span<const std::byte> bytes) {
          if (name != target.own.name() || !first_codes.empty()) return;
          first_codes.assign(bytes.begin(), bytes.end());
        });
  };
  convert();  // the source now keeps the experts in memory

  const std::vector<float> w = stack.dequantized(0).floats();
  const float g = nvfp4_global_scale(fabsf(std::ranges::max(w, {}, fabsf)));
  std::vector<std::byte> codes(w.size() / 2);
  std::vector<std::uint8_t> scales(w.size() / nvfp4_block);
  quantize_nvfp4(w, g, reinterpret_cast<std::uint8_t*>(codes.data()), scales.data());
  if (codes != first_codes) throw EnvironmentError("the converter's codes are not the quantiser's");

  const double millions = static_cast<double>(w.size()) / 1e6;
  return {fmt::format("convert {} experts, one core", stack.is_fp8() ? "FP8" : "BF16"),
          "M weights/s",
          millions * static_cast<double>(target.own.matrices()) / median_seconds(repeats, convert),
          "only widening them to FP32",
          millions / median_seconds(repeats, [&] { stack.dequantized(0); })};
}

}  // namespace

double median_seconds(int count, const std::function<void()>& timed,
                      const std::function<void()>& prepare) {
  std::vector<double> seconds;
  for (int i = 0; i < count; ++i) {
    if (prepare) prepare();
    const auto start = std::chrono::steady_clock::now();
    timed();
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  return seconds[count / 2];
}

std::vector<Measurement> cpu_products() {
  const int threads = thread_count();
  set_thread_count(1);
  std::vector<Measurement> results;
  measure_product(128, 512, 4096, results);
  measure_product(1, 4096, 4096, results);
  set_thread_count(threads);
  return results;
}

std::vector<Measurement> conversion() {
  const int threads = thread_count();
  set_thread_count(1);
  const Model model = fixture_model("lean");
  std::vector<Measurement> results;
  for (const Index layer : {1, 2})
    results.push_back(measure_conversion(model.layers[layer].experts.down));
  set_thread_count(threads);
  return results;
}

std::vector<Measurement> cuda_model() {
  constexpr Index prompt = 4096;
  const Model model = fixture_model("wide");
  const std::vector<Token> tokens = random_tokens(model.config, default_seed, prompt + repeats + 1);
  const auto engine = cuda::make_engine(model);
  const auto feed = [&](Index count) {
    return engine->feed(std::span(tokens).subspan(engine->position(), count));
  };

  // The prefill and decode kernels must agree, which also loads the weights and warms both up.
  const std::vector<float> at_once = feed(prompt);
  engine->reset();
  feed(prompt - 1);
  if (feed(1) != at_once)
    throw EnvironmentError("the cuda engine's prefill and decode bits differ");

  const double prefill = median_seconds(
      repeats, [&] { feed(prompt); }, [&] { engine->reset(); });
  const double decode = median_seconds(repeats, [&] { feed(1); });
  const std::string peer = "vendor reference on an H100, not rerun";
  return {{"cuda wide, prefill of 4096 tokens", "ms", 1e3 * prefill, peer, 407},
          {"cuda wide, one decode step after it", "ms", 1e3 * decode, peer, 66}};
}

}  // namespace step5::bench
