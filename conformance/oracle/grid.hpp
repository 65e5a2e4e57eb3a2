// FP64 matrices, and products of uncertain rows.
#pragma once

#include <memory>

#include "conformance/oracle/ops.hpp"
#include "conformance/oracle/uncertain.hpp"

namespace step5::oracle {

/// Row-major.
class Grid {
 public:
  /// The elements are left unset.
  Grid(Index rows, Index columns)
      : rows_(rows),
        columns_(columns),
        values_(std::make_unique_for_overwrite<double[]>(rows * columns)) {}

  /// Element (row, column) is entry(row, column).
  template <class Entry>
  Grid(Index rows, Index columns, Entry entry) : Grid(rows, columns) {
    for (Index row = 0; row < rows; ++row) {
      double* line = (*this)[row];
      for (Index column = 0; column < columns; ++column) line[column] = entry(row, column);
    }
  }

  Index rows() const { return rows_; }
  Index columns() const { return columns_; }
  double* operator[](Index row) { return values_.get() + row * columns_; }
  const double* operator[](Index row) const { return values_.get() + row * columns_; }

  template <class Function>
  Grid map(Function f) const {
    return {rows_, columns_, [&](Index row, Index column) { return f((*this)[row][column]); }};
  }
  Grid squared() const {
    return map([](double x) { return x * x; });
  }
  Grid transposed() const {
    return {columns_, rows_, [&](Index row, Index column) { return (*this)[column][row]; }};
  }

 private:
  Index rows_;
  Index columns_;
  std::unique_ptr<double[]> values_;
};

/// a · bᵀ
Grid multiply(const Grid& a, const Grid& b);

/// One side of a product: rows of uncertain values, a grid for each of their parts.
struct Factor {
  /// Exact values.
  explicit Factor(Grid exact);
  explicit Factor(const std::vector<std::span<const Uncertain>>& rows);

  Grid values;
  Grid squares;
  bool uncertain = false;
  Grid variances{0, 0};
  Grid reaches{0, 0};
};

/// The length of the sums that a port may take with Hopper's FP8 instruction, or zero.
Index fp8_chain_of(const Coding& input, Index columns);

/// How a port may take a sum of `count` products.
struct Summation {
  Index count = 0;
  Index fp8_chain = 0;
  AllReduce reduce;

  /// What that adds to a sum whose terms' squares add up to `squares`.
  double variance(double sum, double squares) const;
  Uncertain operator()(Uncertain sum, double squares) const;
};

/// Every row of x with every row of w, as [x's rows, w's rows].
std::vector<Uncertain> dot_products(const Factor& x, const Factor& w, Index fp8_chain = 0,
                                    AllReduce reduce = {});

}  // namespace step5::oracle
