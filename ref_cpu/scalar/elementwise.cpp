#include "ref_cpu/scalar/formulas.hpp"
#include "ref_cpu/scalar/scalar.hpp"

namespace step5::scalar {

// [heads, dim], [heads] → [heads, dim]
Rows apply(const HeadGate& /*op*/, const Rows& heads, const Rows& gates) {
  const Index dim = heads.width() / gates.width();
  Rows y = heads;
  for (Index row = 0; row < y.size(); ++row) {
    for (Index head = 0; head < gates.width(); ++head) {
      for (float& value : part(y[row], head, dim)) value = gate_head(value, gates[row][head]);
    }
  }
  return y;
}

// [hidden] twice → [hidden]
Rows apply(const Add& /*op*/, const Rows& a, const Rows& b) {
  Rows y(a.positions(), a.width());
  for (std::size_t i = 0; i < y.values().size(); ++i) y.values()[i] = a.values()[i] + b.values()[i];
  return y;
}

// [width] twice → [width]
Rows apply(const SwiGlu& op, const Rows& gate, const Rows& up) {
  Rows y(gate.positions(), gate.width());
  for (std::size_t i = 0; i < y.values().size(); ++i) {
    y.values()[i] = swiglu(gate.values()[i], up.values()[i], op.limit);
  }
  return y;
}

// [width] → [width]
Rows apply(const LayerScale& op, const Rows& x) {
  const std::vector<float> gamma = op.weight.floats();
  Rows y = x;
  for (Index row = 0; row < y.size(); ++row) {
    for (Index i = 0; i < y.width(); ++i) y[row][i] = bf(x[row][i] * gamma[i]);
  }
  return y;
}

// [width] twice → [width]
Rows apply(const NarrowAdd& /*op*/, const Rows& a, const Rows& b) {
  Rows y = apply(Add{}, a, b);
  for (float& value : y.values()) value = bf(value);
  return y;
}

// [width] → [width]
Rows apply(const QuickGelu& /*op*/, const Rows& x) {
  Rows y = x;
  for (float& value : y.values()) value = quick_gelu(value);
  return y;
}

}  // namespace step5::scalar
