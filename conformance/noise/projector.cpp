#include "conformance/noise/projector.hpp"

#include "conformance/oracle/grid.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5::noise {
namespace {

using oracle::Uncertain;

/// One input row, and the place for its results.
struct Use {
  std::span<const Uncertain> x;
  std::span<Uncertain> y;
  double unit = 0;  ///< a power of two near the largest input, so that squares stay within FP32
  bool is_exact = true;
};

class ProjectorRun {
 public:
  ProjectorRun(Workbench& bench, const ExpertStack& stack,
               std::span<const oracle::Projection> batches)
      : bench_(bench), stack_(stack), batches_(batches) {
    for (const oracle::Projection& batch : batches) {
      for (std::size_t i = 0; i < batch.inputs.size(); ++i) {
        uses_.push_back({batch.inputs[i], batch.outputs[i]});
      }
    }
    parallel_for(std::ssize(uses_), [&](Index i) { survey(uses_[i]); });
  }

  void finish(const oracle::Summation& summation) {
    using enum fp32::Form;
    const bool is_exact = std::ranges::all_of(uses_, &Use::is_exact);
    const Rows sums = product(plain, [](Uncertain x) { return x.value; });
    const Rows squares = product(square, [](Uncertain x) { return x.value * x.value; });
    const Rows variances =
        is_exact ? Rows() : product(square, [](Uncertain x) { return x.variance; });
    const Rows reaches =
        is_exact ? Rows() : product(magnitude, [](Uncertain x) { return x.reach; });

    // A term's square may have been too small for FP32.
    const double lost = static_cast<double>(summation.count) * 0x1p-126;
    parallel_for(std::ssize(uses_), [&](Index row) {
      const auto& [x, y, unit, unused] = uses_[row];
      for (Index i = 0; i < std::ssize(y); ++i) {
        const Uncertain sum(unit * sums[row][i], is_exact ? 0 : unit * unit * variances[row][i],
                            is_exact ? 0 : unit * reaches[row][i]);
        y[i] = summation(sum, unit * unit * (squares[row][i] + lost));
      }
    });
  }

 private:
  static void survey(Use& use) {
    double largest = 0;
    for (const Uncertain& x : use.x) {
      largest = std::max(largest, std::abs(x.value) + x.reach);
      use.is_exact &= x.variance == 0;
    }
    use.unit = largest > 0 ? std::exp2(std::logb(largest)) : 0;
  }

  /// Of `term` of each input, in its row's unit, with that form of the weights.
  template <class Term>
  Rows product(fp32::Form form, Term term) {
    const Index depth = stack_.values.spec.columns();
    const auto fill = [&](const Positions& some, std::span<float> values) {
      for (Index row = 0; row < std::ssize(some); ++row) {
        const Use& use = uses_[some[row]];
        const double by = use.unit > 0 ? 1 / use.unit : 1;
        std::ranges::transform(use.x, part(values, row, depth).begin(), [&](const Uncertain& x) {
          return static_cast<float>(term({x.value * by, x.variance * by * by, x.reach * by}));
        });
      }
    };
    const Value x = bench_.upload(position_range(0, std::ssize(uses_)), depth, fill);
    const Value y = bench_.blank(x.positions, stack_.values.spec.shape.end()[-2]);

    fp32::Batch products;
    Index row = 0;
    for (const oracle::Projection& batch : batches_) {
      for (const Index end = row + std::ssize(batch.inputs); row < end; ++row) {
        products.x.push_back(x.rows[row]);
        products.y.push_back(y.data() + row * y.width);
      }
      fp32::Weights w = bench_.weights(stack_, batch.matrix, batch.scales);
      w.rounding = rounding_of(batch.scales.scaled);
      w.form = form;
      products.close(y.width, depth, w);
      if (bench_.is_crowded()) bench_.multiply(std::exchange(products, {}));
    }
    bench_.multiply(products);
    return bench_.download(y);
  }

  Workbench& bench_;
  const ExpertStack& stack_;
  std::span<const oracle::Projection> batches_;
  std::vector<Use> uses_;
};

}  // namespace

oracle::Projector projector_on(Workbench& bench) {
  return [&bench](const ExpertStack& stack, std::span<const oracle::Projection> batches,
                  const oracle::Summation& summation) {
    ProjectorRun(bench, stack, batches).finish(summation);
  };
}

}  // namespace step5::noise
