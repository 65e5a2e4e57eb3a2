// Rows and weights in the memory of an FP32 machine.
#pragma once

#include <functional>
#include <map>

#include "conformance/oracle/ops.hpp"
#include "ref_cpu/fp32/machine.hpp"

namespace step5::noise {

/// Rows by position. They are listed one by one, so selecting and merging copies none of them.
struct Value {
  Positions positions;
  std::vector<const float*> rows;
  Index width = 0;
  std::vector<fp32::Block> owners;
  bool is_on_host = false;  ///< from Workbench::keep()

  Index size() const { return std::ssize(positions); }
  /// For a value from Workbench::blank(), whose rows follow each other.
  float* data() const { return const_cast<float*>(rows.front()); }
  /// Those of `wanted` that it has.
  Value select(const Positions& wanted) const;
  /// Adds the other's rows at positions that are not there yet.
  void merge(const Value& other);
};

fp32::Rounding rounding_of(oracle::Format format);

class Workbench {
 public:
  /// A null `machine` stands for the host's.
  explicit Workbench(std::shared_ptr<fp32::Machine> machine)
      : owner_(machine != nullptr ? std::move(machine) : fp32::host_machine()), machine_(*owner_) {}

  /// The bytes that reruns may fill with rows, and that one op may take for its own use.
  Index rows_budget() const { return machine_.budget() / 6; }
  Index scratch_budget() const { return machine_.budget() / 32; }

  Value blank(const Positions& positions, Index width);
  Value upload(const Rows& rows);
  /// `fill` is called across the threads, with some of the positions and the place for their rows.
  Value upload(const Positions& positions, Index width,
               const std::function<void(const Positions&, std::span<float>)>& fill);
  /// For rows that no task reads, such as the ids of experts. Downloading them waits for no work.
  static Value keep(Rows rows);
  Rows download(const Value& value);
  /// The same rows, evenly spaced.
  Value packed(const Value& value);

  // What these give is valid for the next run() or multiply().
  fp32::Source source(const Value& value);
  fp32::Parts parts(const Value& value, Index width);
  template <class Element>
  const Element* lend(const std::vector<Element>& values) {
    return fp32::data_of<Element>(lent_.emplace_back(machine_.upload(values)));
  }
  /// One matrix of a stack. `grid` is asked for unless scales of that `variety` are at hand.
  fp32::Weights weights(const ExpertStack& stack, Index matrix, int variety,
                        const std::function<oracle::ScaleGrid()>& grid);
  fp32::Weights weights(const ExpertStack& stack, Index matrix, const oracle::ScaleGrid& grid);
  /// Whether so many weights are on loan that their products had better be done.
  bool is_crowded() const { return lent_bytes_ > scratch_budget(); }

  void run(const fp32::Task& task, Index items);
  void multiply(const fp32::Batch& batch);

  /// Weights stay until this is called, as far as they fit. Every pass reads them in the same
  /// order, so letting the oldest go would make each pass load them all.
  void drop_weights();

 private:
  using Key = std::tuple<const WeightSource*, std::string, Index>;

  struct Scales {
    fp32::Block block;
    oracle::ScaleGrid grid;
  };

  void end_loans();
  fp32::Weights scaled(const ExpertStack& stack, Index matrix, const Scales& scales);
  Scales uploaded(oracle::ScaleGrid grid);

  std::shared_ptr<fp32::Machine> owner_;
  fp32::Machine& machine_;
  std::vector<fp32::Block> lent_;
  Index lent_bytes_ = 0;
  std::map<Key, fp32::Loaded> matrices_;
  std::map<std::pair<Key, int>, Scales> scales_;
  Index matrix_bytes_ = 0;
  std::vector<float> staging_;
};

}  // namespace step5::noise
