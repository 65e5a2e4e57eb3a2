// The cpu back end's lines of the benchmark.
#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/dot16.hpp"
#include "ref_cpu/vector/product.hpp"
#include "tools/bench/bench.hpp"

namespace step5::bench {

void eigen_product(const float* x, const float* w, float* y, Index rows, Index outputs,
                   Index inputs);

namespace {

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

}  // namespace

std::vector<Measurement> cpu_products() {
  const int threads = thread_count();
  set_thread_count(1);
  std::vector<Measurement> results;
  measure_product(128, 512, 4096, results);
  measure_product(1, 4096, 4096, results);
  set_thread_count(threads);
  return results;
}

}  // namespace step5::bench
