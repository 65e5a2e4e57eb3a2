#include "ref_cpu/checkpoint/single_experts.hpp"

#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

class StackedExperts : public WeightSource {
 public:
  explicit StackedExperts(std::shared_ptr<const WeightSource> inner) : inner_(std::move(inner)) {}

  bool contains(const std::string& name) const override {
    return inner_->contains(name) || is_scattered(name);
  }

  void require(const TensorSpec& spec) const override {
    if (!is_scattered(spec.name)) return inner_->require(spec);
    for (Index expert = 0; expert < spec.shape[0]; ++expert) inner_->require(part_of(spec, expert));
  }

  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override {
    if (!is_scattered(spec.name)) return inner_->read(spec, first_row, rows);
    // A list of scales is one row, with an element for each expert.
    const bool is_list = spec.shape.size() == 1;
    const Index each = is_list ? 1 : spec.shape[1];
    const Index end = is_list ? spec.shape[0] : first_row + rows;
    const auto bytes = std::make_shared<std::vector<std::byte>>();
    for (Index row = first_row, count = 0; row < end; row += count) {
      count = std::min(each - row % each, end - row);
      Matrix piece = inner_->read(part_of(spec, row / each), row % each, count);
      if (count == rows && !is_list) return piece;
      bytes->insert(bytes->end(), piece.bytes().begin(), piece.bytes().end());
    }
    return {spec.type, rows, spec.columns(), bytes->data(), bytes};
  }

  void release_pages() const override { inner_->release_pages(); }

 private:
  bool is_scattered(const std::string& name) const {
    return name.find(".moe.") != name.npos && !inner_->contains(name) &&
           inner_->contains(expert_tensor_name(name, 0));
  }

  static TensorSpec part_of(const TensorSpec& stack, Index expert) {
    return {expert_tensor_name(stack.name, expert),
            stack.type,
            {stack.shape.begin() + 1, stack.shape.end()}};
  }

  std::shared_ptr<const WeightSource> inner_;
};

}  // namespace

std::shared_ptr<const WeightSource> with_experts_stacked(
    std::shared_ptr<const WeightSource> weights) {
  return std::make_shared<StackedExperts>(std::move(weights));
}

}  // namespace step5
