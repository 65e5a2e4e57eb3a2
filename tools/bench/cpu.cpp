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

using Work = std::function<void()>;

class HostProduct {
 public:
  HostProduct(Index rows, Index outputs, Index inputs)
      : rows_(rows),
        w_(draw_matrix(distribution(default_seed, "w", 0, 1), DType::bf16, inputs, 0, outputs)),
        w_floats_(w_.floats()),
        x_(draw_matrix(distribution(default_seed, "x", 0, 1), DType::bf16, inputs, 0, rows)
               .floats()) {}

  /// Empty where the peer cannot run.
  Work by_eigen() const {
    if (!peer_can_run()) return {};
    return [this, y = std::vector<float>(rows_ * w_.rows)]() mutable {
      eigen_product(x_.data(), w_floats_.data(), y.data(), rows_, w_.rows, w_.columns);
    };
  }

  /// Checks the bits first.
  Work by(const cpu::PanelKernel& kernel, int threads) const {
    const Index inputs = w_.columns;
    const auto multiply = [=, this, &kernel] {
      set_thread_count(threads);
      return cpu::multiply(kernel, cpu::PackedRows(x_, inputs), w_);
    };
    const std::vector<float> y = multiply();
    for (Index n = 0; n < w_.rows; ++n) {
      const Index row = n % rows_;
      if (y[row * w_.rows + n] == chain(&x_[row * inputs], &w_floats_[n * inputs], inputs))
        continue;
      throw EnvironmentError("the {} kernel's bits are not the scalar reference's", kernel.name);
    }
    return multiply;
  }

  /// The two take turns, so that a busy spell on the machine slows both.
  Measurement race(const cpu::PanelKernel& kernel, int threads, const char* peer_name,
                   const Work& peer) const {
    const Work ours = by(kernel, threads);
    Measurement line{fmt::format("cpu {}, {}x{}x{}, {}", kernel.name, rows_, w_.columns, w_.rows,
                                 threads == 1 ? "one core" : "two cores"),
                     "G multiply-adds/s"};
    std::vector<double> our_rates;
    std::vector<double> peer_rates;
    for (int i = 0; i < repeats; ++i) {
      our_rates.push_back(rate_of(ours));
      if (peer) peer_rates.push_back(rate_of(peer));
    }
    line.ours = median(our_rates);
    line.peer = peer_name;
    if (peer) line.peers = median(peer_rates);
    return line;
  }

 private:
  /// After a run of its own, which gives it back the caches.
  double rate_of(const Work& work) const {
    return static_cast<double>(rows_ * w_.rows * w_.columns) / 1e9 / median_seconds(1, work, work);
  }

  Index rows_;
  Matrix w_;
  std::vector<float> w_floats_;
  std::vector<float> x_;
};

/// The target is for the kernel that the back end picks.
void measure_one_core(const HostProduct& product, double least_speedup, double least_rate,
                      std::vector<Measurement>& results) {
  for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
    Measurement& line =
        results.emplace_back(product.race(*kernel, 1, "Eigen FP32", product.by_eigen()));
    if (kernel != &cpu::default_kernel()) continue;
    line.least_speedup = least_speedup;
    line.least_rate = least_rate;
  }
}

Measurement measure_two_cores(const HostProduct& product) {
  const cpu::PanelKernel& kernel = cpu::default_kernel();
  Measurement line = product.race(kernel, 2, "the same on one core", product.by(kernel, 1));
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
