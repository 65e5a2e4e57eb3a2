// Plain FP32 arithmetic on the CPU or on a GPU, with the same bits on both. The checker reruns
// layers on it, where dot16's bits would be no better than any others, and several times slower.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "ref_cpu/checkpoint/weight.hpp"
#include "ref_cpu/fp32/product.hpp"
#include "ref_cpu/fp32/tasks.hpp"

namespace step5::fp32 {

/// A machine's memory. It may be dropped as soon as the work on it is asked for, and must not
/// outlive the machine.
using Block = std::shared_ptr<const void>;

template <class Element>
Element* data_of(const Block& block) {
  return static_cast<Element*>(const_cast<void*>(block.get()));
}

/// One matrix, dense and in a type that Weights takes.
struct Loaded {
  Block block;
  DType type = DType::f32;
  Index bytes = 0;
};

/// Products that are independent of each other. The rows are in the machine's memory.
struct Batch {
  std::vector<const float*> x;
  std::vector<float*> y;
  std::vector<Product> products;

  /// Adds the product of the rows that were listed since the last one.
  void close(Index outputs, Index depth, const Weights& w);
};

class Machine {
 public:
  virtual ~Machine() = default;

  /// The bytes that its user may hold at one time.
  virtual Index budget() const = 0;
  /// Uninitialised.
  virtual Block allocate(Index bytes) = 0;
  virtual void write(void* to, std::span<const std::byte> bytes) = 0;
  virtual void read(const void* from, std::span<std::byte> bytes) = 0;

  /// Matrix number `matrix` of a stack, without its scales. A lone matrix is a stack of one.
  virtual Loaded load(const ExpertStack& stack, Index matrix) = 0;

  virtual void multiply(const Batch& batch) = 0;
  virtual void run(const Task& task, Index items) = 0;

  template <class Element>
  Block upload(const std::vector<Element>& values) {
    const auto bytes = std::as_bytes(std::span(values));
    Block block = allocate(std::ssize(bytes));
    write(data_of<void>(block), bytes);
    return block;
  }
};

/// The matrix in host memory, widened to FP32 unless Weights takes its type.
Matrix read_operand(const ExpertStack& stack, Index matrix);

/// Uses vector instructions and threads.
std::unique_ptr<Machine> host_machine();

}  // namespace step5::fp32
