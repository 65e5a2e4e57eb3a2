// Random tensors for the timings of ops, and the rows of them that are checked.
#pragma once

#include "ref_cpu/base/error.hpp"
#include "ref_cuda/bench/stopwatch.hpp"
#include "ref_cuda/memory/tensor.hpp"

namespace step5::cuda {

inline Tensor drawn_tensor(const Stream& stream, std::string_view name, const Places& places,
                           Index width, DType type) {
  return {places, width, type, drawn(stream, name, type, places.size() * width)};
}

inline double bytes_of(const Tensor& x) { return static_cast<double>(x.rows() * x.row_bytes()); }

/// The first, the middle and the last row.
inline Rows some_rows_of(const Stream& stream, const Tensor& x) {
  const Positions ends = united({x.places.first()}, {x.places.last()});
  return download(stream, select(stream, x, united(ends, {x.places.first() + x.rows() / 2})));
}

inline void require_cpu_values(std::string_view work, std::span<const float> got,
                               std::span<const float> expected) {
  if (std::ranges::equal(got, expected)) return;
  throw EnvironmentError("{}: the values are not those of the cpu back end", work);
}

}  // namespace step5::cuda
