#include "ref_cpu/model/moves.hpp"

#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/scalar/scalar.hpp"

namespace step5::scalar {

// [width] twice → [2 · width]
Rows apply(const Join& op, const Rows& a, const Rows& b) { return moved(op, a, b); }

// [any] → the op's shape. Only pixels are not BF16 already.
Rows apply(const Columns& op, const Rows& x) {
  Rows y = moved(op, x);
  for (float& value : y.values()) value = bf(value);
  return y;
}

// [channels] → [channels, 3, 3]
Rows apply(const Windows& op, const Rows& x) { return moved(op, x); }

}  // namespace step5::scalar
