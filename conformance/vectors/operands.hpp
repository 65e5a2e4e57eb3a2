// Reads a case's tensors and settings as an op's operands. They may come from anywhere, so each is
// checked, and so is whatever an op would use as an index.
#pragma once

#include <set>

#include "conformance/vectors/vectors.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/checkpoint/weight.hpp"
#include "ref_cpu/model/rows.hpp"

namespace step5::vectors {

/// Ids and positions travel in floats.
constexpr Index max_id = Index{1} << 24;

/// An axis of any length but zero.
constexpr Index any_length = -1;

/// Such as "BF16 [3, 256]".
std::string describe(const Tensor& tensor);
/// Its id, or its op if it has none.
std::string label_of(const Case& problem);

/// An InputError, which starts with `origin`, unless bytes and rows agree with the shape.
void require_sound(const Tensor& tensor, const std::string& origin);

/// Also the source of the case's weights. The case must outlive it.
class Operands : public WeightSource {
 public:
  explicit Operands(const Case& problem) : case_(problem) {}

  bool has(const std::string& name) const { return case_.inputs.contains(name); }
  const Tensor& unchecked(const std::string& name) const { return case_.input(name); }
  /// The tensor's whole shape, which must fit `pattern`.
  Shape shape(const std::string& name, DType type, const Shape& pattern);

  Index count(const std::string& setting, Index least, Index most = max_id);
  float positive(const std::string& setting);

  /// Ids from `least` up to `end`.
  std::vector<Index> ids(const std::string& name, const Shape& pattern, Index least, Index end);
  /// Reads `positions`, at which later calls of rows() place their rows.
  const Positions& read_positions();
  /// Without positions, the first tensor that is read decides how many rows there are.
  Rows rows(const std::string& name, DType type, Shape row);
  Rows id_rows(const std::string& name, Shape row, Index least, Index end);
  /// The rows of a paged cache, by the position that each holds.
  Rows cache(const std::string& name, const Shape& row);
  /// A tensor whose rows are not the output's.
  Rows table(const std::string& name, DType type, const Shape& pattern);

  Weight weight(const std::string& name, DType type, const Shape& pattern);
  /// An NVFP4 matrix or stack, from `weight` and its two scales.
  Weight nvfp4_weight(const Shape& pattern);
  /// A weight that is no input of the case.
  Weight zeros(Index count) const;
  void require_rows(const std::string& name, const Rows& ids) const;

  /// Refuses the inputs and settings that nothing has asked for.
  void require_all_used() const;

  template <class... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> text, Args&&... args) const {
    throw InputError("{}: {}", label_of(case_), fmt::format(text, std::forward<Args>(args)...));
  }

  bool contains(const std::string& name) const override { return has(name); }
  void require(const TensorSpec& /*spec*/) const override {}
  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override;

 private:
  Shape with_row_axis(const std::string& name, Shape row);
  Rows filled(const std::string& name, Positions positions) const;

  const Case& case_;
  Positions positions_;
  std::set<std::string> used_inputs_;
  std::set<std::string> used_settings_;
};

}  // namespace step5::vectors
