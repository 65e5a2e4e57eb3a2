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

class HostProduct {
 public:
  HostProduct(Index rows, Index outputs, Index inputs)
      : rows_(rows),
        w_(draw_matrix(distribution(default_seed, "w", 0, 1), DType::bf16, inputs, 0, outputs)),
        w_floats_(w_.floats()),
        x_(draw_matrix(distribution(default_seed, "x", 0, 1), DType::bf16, inputs, 0, rows)
               .floats()) {}

  double eigen_rate() const {
    if (!peer_can_run()) return NAN;
    std::vector<float> y(rows_ * w_.rows);
    return rate_of(
        [&] { eigen_product(x_.data(), w_floats_.data(), y.data(), rows_, w_.rows, w_.columns); });
  }

  /// Checks the bits first.
  double rate(const cpu::PanelKernel& kernel) const {
    const Index inputs = w_.columns;
    const auto multiply = [&] { return cpu::multiply(kernel, cpu::PackedRows(x_, inputs), w_); };
    const std::vector<float> y = multiply();
    for (Index n = 0; n < w_.rows; ++n) {
      const Index row = n % rows_;
      if (y[row * w_.rows + n] == chain(&x_[row * inputs], &w_floats_[n * inputs], inputs))
        continue;
      throw EnvironmentError("the {} kernel's bits are not the scalar reference's", kernel.name);
    }
    return rate_of(multiply);
  }

  Measurement line(const cpu::PanelKernel& kernel, const char* cores) const {
    return {fmt::format("cpu {}, {}x{}x{}, {}", kernel.name, rows_, w_.columns, w_.rows, cores),
            "G multiply-adds/s"};
  }

 private:
  double rate_of(const std::function<void()>& multiply) const {
    return static_cast<double>(rows_ * w_.rows * w_.columns) / 1e9 /
           median_seconds(repeats, multiply);
  }

  Index rows_;
  Matrix w_;
  std::vector<float> w_floats_;
  std::vector<float> x_;
};

/// The target is for the kernel that the back end picks.
void measure_one_core(const HostProduct& product, double least_speedup, double least_rate,
                      std::vector<Measurement>& results) {
  const double eigen = product.eigen_rate();
  for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
    Measurement& line = results.emplace_back(product.line(*kernel, "one core"));
    line.ours = product.rate(*kernel);
    line.peer = "Eigen FP32";
    line.peers = eigen;
    if (kernel != &cpu::default_kernel()) continue;
    line.least_speedup = least_speedup;
    line.least_rate = least_rate;
  }
}

Measurement measure_two_cores(const HostProduct& product) {
  const cpu::PanelKernel& kernel = cpu::default_kernel();
  Measurement line = product.line(kernel, "two cores");
  line.peer = "the same on one core";
  line.peers = product.rate(kernel);
  set_thread_count(2);
  line.ours = product.rate(kernel);
  line.least_speedup = 1.8;
  return line;
}

}  // namespace

std::vector<Measurement> cpu_products() {
  const int threads = thread_count();
  set_thread_count(1);
  std::vector<Measurement> results;
  const HostProduct many_rows(128, 512, 4096);
  measure_one_core(many_rows, 0.25, NAN, results);
  measure_one_core(HostProduct(1, 4096, 4096), NAN, 3, results);
  if (threads > 1) results.push_back(measure_two_cores(many_rows));
  set_thread_count(threads);
  return results;
}

}  // namespace step5::bench
