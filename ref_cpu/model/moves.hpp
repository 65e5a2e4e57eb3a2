// The ops that only rearrange values, for rows of any element.
#pragma once

#include "ref_cpu/model/ops.hpp"
#include "ref_cpu/model/rows.hpp"

namespace step5 {

template <class Element>
Table<Element> moved(const Join& op, const Table<Element>& a, const Table<Element>& b) {
  Table<Element> y(a.positions(), 2 * op.width);
  for (Index row = 0; row < y.size(); ++row)
    std::ranges::copy(b[row], std::ranges::copy(a[row], y[row].begin()).out);
  return y;
}

template <class Element>
Table<Element> moved(const Columns& op, const Table<Element>& x) {
  Table<Element> y(x.positions(), RowLayout{op.shape}.width());
  for (Index row = 0; row < y.size(); ++row)
    std::ranges::copy(x[row].subspan(op.first, y.width()), y[row].begin());
  return y;
}

template <class Element>
Table<Element> moved(const Windows& op, const Table<Element>& x) {
  Table<Element> y(op.centred_in(x.positions()), x.width() * Windows::cells);
  for (Index row = 0; row < y.size(); ++row) {
    for (Index cell = 0; cell < Windows::cells; ++cell) {
      const Index source = op.source(y.position(row), cell);
      if (source < 0) continue;
      const auto channels = x.at(source);
      for (Index i = 0; i < x.width(); ++i) y[row][i * Windows::cells + cell] = channels[i];
    }
  }
  return y;
}

}  // namespace step5
