#include "ref_cpu/base/clones.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/fp32/host_product.hpp"
#include "ref_cpu/scalar/formulas.hpp"

namespace step5::fp32 {
namespace {

/// Leaves room, in a machine of 8 GB, for a trace and for the fixtures' own cache.
constexpr Index host_budget = Index{5} << 30;

struct VectorTeam {
  template <class Body>
  void each(int count, Body body) const {
#pragma omp simd
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Term>
  float sum(int count, Term term) const {
    return fold(count, term, 0.0F, [](float a, float b) { return a + b; });
  }

  template <class Term>
  float most(int count, Term term) const {
    return fold(count, term, -HUGE_VALF, [](float a, float b) { return a > b ? a : b; });
  }

  void sync() const {}

 private:
  template <class Term, class Combine>
  float fold(int count, Term term, float start, Combine combine) const {
    float lanes[norm_lanes];
    std::ranges::fill(lanes, start);
    int first = 0;
    for (; first + norm_lanes <= count; first += norm_lanes) {
      each(norm_lanes, [&](int lane) { lanes[lane] = combine(lanes[lane], term(first + lane)); });
    }
    each(count - first, [&](int lane) { lanes[lane] = combine(lanes[lane], term(first + lane)); });
#pragma GCC unroll 5
    for (int half = norm_lanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane)
        lanes[lane] = combine(lanes[lane], lanes[lane + half]);
    }
    return lanes[0];
  }
};

template <class Known>
STEP5_CLONES void run_items(const Known& shared_task, Index first, Index end) {
  const Known task = shared_task;  // no store can change a copy, so loops need not read it again
  for (Index item = first; item < end; ++item) task(VectorTeam{}, item);
}

class HostMachine : public Machine {
 public:
  Index budget() const override { return host_budget; }

  Block allocate(Index bytes) override {
    return std::shared_ptr(std::make_unique_for_overwrite<std::byte[]>(bytes));
  }

  void write(void* to, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, static_cast<std::byte*>(to));
  }

  void read(const void* from, std::span<std::byte> bytes) override {
    std::copy_n(static_cast<const std::byte*>(from), bytes.size(), bytes.begin());
  }

  Loaded load(const ExpertStack& stack, Index matrix) override {
    const Matrix stored = read_operand(stack, matrix);
    return {Block(stored.owner, stored.data), stored.type, std::ssize(stored.bytes())};
  }

  void multiply(const Batch& batch) override { multiply_on_host(batch); }

  void run(const Task& task, Index items) override {
    const Index pieces = std::min<Index>(ceil_div(items, 8), Index{4} * thread_count());
    const auto run_piece = [&](Index piece) {
      const Index first = piece * items / pieces;
      const Index end = (piece + 1) * items / pieces;
      std::visit([&](const auto& known) { run_items(known, first, end); }, task);
    };
    pieces == 1 ? run_piece(0) : parallel_for(pieces, run_piece);
  }
};

}  // namespace

std::unique_ptr<Machine> host_machine() { return std::make_unique<HostMachine>(); }

}  // namespace step5::fp32
