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

/// That instruction truncates every term to 13 bits below the largest term or partial sum.
double fp8_accumulation_variance(Index chain, double sum, double squares) {
  return square(0x1p-13) * static_cast<double>(chain) / 3 * (square(sum) + squares);
}

}  // namespace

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
  for (Index i = 0; i < count; ++i) {
    result[i] =
        result[i].with_noise(accumulation_variance(x.values.columns(), sums[0][i], squares[0][i]) +
                             fp8_accumulation_variance(fp8_chain, sums[0][i], squares[0][i]) +
                             reduce.variance(sums[0][i], squares[0][i]));
    result[i].reach = result[i].limit();
  }
  return result;
}

}  // namespace step5::oracle
