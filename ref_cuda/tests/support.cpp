#define CATCH_CONFIG_EXTERNAL_INTERFACES
#include "ref_cuda/tests/support.hpp"

#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5::testing {
namespace {

constexpr int skipped_status = 77;

struct DeviceRequirement : Catch::TestEventListenerBase {
  using TestEventListenerBase::TestEventListenerBase;

  void testRunStarting(const Catch::TestRunInfo& /*run*/) override {
    if (const std::string reason = cuda::unavailable_reason(); !reason.empty()) {
      fmt::print("skipped: {}\n", reason);
      std::exit(skipped_status);
    }
    const cuda::Device device = cuda::describe_device();
    fmt::print("{}, driver {}, CUDA {}: the probe chose {}\n", device.name, device.driver,
               device.runtime, device.tensor_cores_match ? "tensor cores" : "emulation");
  }
};

CATCH_REGISTER_LISTENER(DeviceRequirement)

}  // namespace

std::string difference(const Rows& got, const Rows& expected, Nans nans) {
  if (got.positions() != expected.positions() || got.width() != expected.width()) {
    return fmt::format("{} rows of {}, expected {} rows of {} at the same positions", got.size(),
                       got.width(), expected.size(), expected.width());
  }
  for (Index i = 0; i < std::ssize(got.values()); ++i) {
    const float a = got.values()[i];
    const float b = expected.values()[i];
    if (is_nan(a) ? is_nan(b) && nans == Nans::must_match : bits_of(a) == bits_of(b)) continue;
    return fmt::format("position {}, element {}: {}, expected {}", got.position(i / got.width()),
                       i % got.width(), a, b);
  }
  return "";
}

Rows drawn(std::string_view name, Positions positions, Index width, DType type) {
  Rows rows(std::move(positions), width);
  const Matrix values = draw_matrix(distribution(1, name, 0, 1), type, width, 0, rows.size());
  decode_floats(type, values.data, rows.values());
  return rows;
}

Rows check_op(const Op& op, const Inputs& inputs, Nans nans) {
  Rows expected = cpu::evaluator()(op, inputs);
  REQUIRE(!expected.values().empty());
  for (const cuda::Dot16 mode : both_modes) {
    INFO(name_of(mode));
    CHECK_THAT(difference(cuda::evaluator(mode)(op, inputs), expected, nans), Catch::Equals(""));
  }
  return expected;
}

std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

SafetensorsFile vendor_golden(const std::string& name) {
  return SafetensorsFile(Path(STEP5_SOURCE_DIR) / "golden" / "vendor" / (name + ".safetensors"));
}

Weight loose_weight(const std::string& name, DType type, Shape shape) {
  static const SyntheticWeights source(Config{.hidden = 256}, default_seed);
  // The source remembers tensors by name.
  TensorSpec spec{name, type, std::move(shape)};
  spec.name = spec.describe() + name;
  return {&source, spec};
}

Matrix EditedWeights::read(const TensorSpec& spec, Index first_row, Index rows) const {
  Matrix stored = base_.read(spec, first_row, rows);
  const auto edit = edits_.find(spec.name);
  if (edit == edits_.end()) return stored;
  std::vector<float> values = stored.floats();
  for (Index i = 0; i < std::ssize(values); ++i) {
    values[i] = edit->second(first_row * stored.columns + i, values[i]);
  }
  return make_matrix(stored.type, values, stored.columns);
}

}  // namespace step5::testing
