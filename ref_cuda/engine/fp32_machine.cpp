#include "ref_cpu/fp32/machine.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/kernels/fp32/fp32.hpp"
#include "ref_cuda/memory/layout.hpp"
#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {
namespace {

/// What an evaluator takes at the release's widths: the output matrix or its slots for experts, and
/// one op's rows.
constexpr Index evaluator_bytes = 3072 * mebibyte;

class DeviceMachine : public fp32::Machine {
 public:
  explicit DeviceMachine(Index budget) : budget_(budget), stream_(false, budget) {}

  Index budget() const override { return budget_; }
  Index peak_bytes() const { return stream_.pool().peak_bytes(); }

  fp32::Block allocate(Index bytes) override { return stream_.allocate(bytes).owner(); }

  void write(void* to, std::span<const std::byte> bytes) override {
    stream_.write(borrowed(to), bytes);
  }

  void read(const void* from, std::span<std::byte> bytes) override {
    stream_.read(borrowed(const_cast<void*>(from)), bytes);
  }

  fp32::Loaded load(const ExpertStack& stack, Index matrix) override {
    const MatrixLayout layout(stack);
    if (is_drawn(layout) && layout.planes[0].type == stack.values.spec.type) {
      const Memory memory = stream_.allocate(layout.bytes);
      load_matrix(stream_.queue(), layout, matrix, memory.as());
      return {memory.owner(), stack.values.spec.type, layout.bytes};
    }
    const Matrix stored = fp32::read_operand(stack, matrix);
    return {stream_.upload(stored.bytes()).owner(), stored.type, std::ssize(stored.bytes())};
  }

  void multiply(const fp32::Batch& batch) override {
    std::map<std::pair<int, DType>, std::vector<kernels::Fp32Tile>> by_kernel;
    int most_outputs = 0;
    for (int i = 0; i < std::ssize(batch.products); ++i) {
      const fp32::Product& product = batch.products[i];
      most_outputs = std::max(most_outputs, product.outputs);
      for (int row = 0; row < product.rows;) {
        const int height = height_for(product.rows - row);
        by_kernel[{height, product.w.type}].push_back({i, row});
        row += height;
      }
    }
    const Memory x = stream_.upload<const float*>(batch.x);
    const Memory y = stream_.upload<float*>(batch.y);
    const Memory products = stream_.upload<fp32::Product>(batch.products);
    for (const auto& [kernel, tiles] : by_kernel) {
      const Memory listed = stream_.upload<kernels::Fp32Tile>(tiles);
      kernels::multiply_tiles(stream_.queue(),
                              {x.as<const float*>(), y.as<float*>(), products.as<fp32::Product>(),
                               listed.as<kernels::Fp32Tile>(), std::ssize(tiles), kernel.first,
                               kernel.second, most_outputs});
    }
  }

  void run(const fp32::Task& task, Index items) override {
    kernels::run_task(stream_.queue(), task, items);
  }

 private:
  static Memory borrowed(void* data) {
    return Memory({std::shared_ptr<std::byte>(), static_cast<std::byte*>(data)});
  }

  /// A tile costs as much when it is partly empty, so 96 rows are better cut in two.
  static int height_for(int rows) {
    const auto [low, middle, high] = kernels::fp32_tile_rows;
    return rows <= low ? low : rows <= low + middle ? middle : high;
  }

  Index budget_;
  Stream stream_;
};

}  // namespace

std::shared_ptr<fp32::Machine> fp32_machine(Index device_bytes) {
  needs_emulation(Dot16::emulated);  // refuses where there is no device
  const Index free = free_device_bytes();
  const Index all = device_bytes > 0 ? std::min(device_bytes, free) : free;
  return std::make_shared<DeviceMachine>(all - std::min(all / 3, evaluator_bytes));
}

Index peak_device_bytes(const fp32::Machine& machine) {
  const auto* device = dynamic_cast<const DeviceMachine*>(&machine);
  return device != nullptr ? device->peak_bytes() : 0;
}

}  // namespace step5::cuda
