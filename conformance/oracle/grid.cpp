#include "conformance/oracle/grid.hpp"

namespace step5::oracle {

// gemm.cpp
void portable_gemm(const double* a, const double* b, double* c, Index m, Index n, Index k);
void avx2_gemm(const double* a, const double* b, double* c, Index m, Index n, Index k);

namespace {

auto* fastest_gemm() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2_gemm;
#endif
  return portable_gemm;
}

Grid part_of(const std::vector<std::span<const Uncertain>>& rows, double Uncertain::*member) {
  return {std::ssize(rows), rows.empty() ? 0 : std::ssize(rows.front()),
          [&](Index row, Index column) { return rows[row][column].*member; }};
}

}  // namespace

Index fp8_chain_of(const Coding& input, Index columns) {
  if (input.codes != e4m3 && input.codes != e5m2) return 0;
  return input.block == 0 || input.block == whole_row ? columns : input.block;
}

double Summation::variance(double sum, double squares) const {
  // The FP8 instruction truncates every term to 13 bits below the largest term or partial sum.
  const double of_fp8 =
      square(0x1p-13) * static_cast<double>(fp8_chain) / 3 * (square(sum) + squares);
  return accumulation_variance(count, sum, squares) + of_fp8 + reduce.variance(sum, squares);
}

Uncertain Summation::operator()(Uncertain sum, double squares) const {
  sum = sum.with_noise(variance(sum.value, squares));
  return {sum.value, sum.variance, sum.limit()};
}

Grid multiply(const Grid& a, const Grid& b) {
  Grid c(a.rows(), b.rows());
  if (a.rows() > 0 && b.rows() > 0)
    fastest_gemm()(a[0], b[0], c[0], a.rows(), b.rows(), a.columns());
  return c;
}

Factor::Factor(Grid exact) : values(std::move(exact)), squares(values.squared()) {}

Factor::Factor(const std::vector<std::span<const Uncertain>>& rows)
    : Factor(part_of(rows, &Uncertain::value)) {
  for (const auto& row : rows) {
    uncertain |= std::ranges::any_of(row, [](const Uncertain& x) { return x.variance > 0; });
  }
  if (!uncertain) return;
  variances = part_of(rows, &Uncertain::variance);
  reaches = part_of(rows, &Uncertain::reach);
}

std::vector<Uncertain> dot_products(const Factor& x, const Factor& w, Index fp8_chain,
                                    AllReduce reduce) {
  const Grid sums = multiply(x.values, w.values);
  const Grid squares = multiply(x.squares, w.squares);
  std::vector<Uncertain> result(sums[0], sums[sums.rows()]);
  const Index count = std::ssize(result);

  if (x.uncertain) {
    const Grid variances = multiply(x.variances, w.squares);
    const Grid reaches = multiply(x.reaches, w.values.map([](double v) { return std::abs(v); }));
    for (Index i = 0; i < count; ++i) result[i] = {sums[0][i], variances[0][i], reaches[0][i]};
  }
  if (w.uncertain) {
    const Grid variances = multiply(x.squares, w.variances);
    for (Index i = 0; i < count; ++i) result[i] = result[i].with_noise(variances[0][i]);
  }
  const Summation summation{x.values.columns(), fp8_chain, reduce};
  for (Index i = 0; i < count; ++i) result[i] = summation(result[i], squares[0][i]);
  return result;
}

}  // namespace step5::oracle
