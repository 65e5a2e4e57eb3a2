#include "conformance/weights/conversion.hpp"

#include <fmt/core.h>

#include "conformance/weights/likeness.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5 {
namespace {

/// A matrix is compared in slabs of about so many elements.
constexpr Index slab_elements = Index{1} << 22;
/// Causes that need the whole matrix are tried up to this size, which leaves out the embedding.
constexpr Index whole_elements = Index{1} << 26;
/// So many rows are sought elsewhere in the matrix, and in other experts.
constexpr Index sought_rows = 8;

/// A tensor, or one expert of a stack.
struct StoredMatrix {
  ExpertStack stack;
  Index expert = 0;

  const TensorSpec& spec() const { return stack.values.spec; }
  Index rows() const { return spec().shape.size() == 3 ? stack.outputs() : spec().rows(); }

  bool has_scales() const { return stack.is_fp8() || stack.is_nvfp4(); }

  /// Without the scales.
  Rows codes(const Positions& range) const {
    Rows values(range, spec().columns());
    const Matrix stored = stack.values.read(expert * rows() + range.front(), values.size());
    decode_floats(stored.type, stored.data, values.values());
    return values;
  }

  using Scaling = std::function<float(const std::vector<float>& scales, Index down, Index across)>;

  Rows scaled(const Positions& range, const Scaling& scale_of) const {
    const std::vector<float> scales =
        stack.is_fp8() ? stack.scales_of(expert) : std::vector{stack.global_scale_of(expert)};
    Rows values = codes(range);
    for (Index row = 0; row < values.size(); ++row) {
      for (Index first = 0; first < values.width(); first += fp8_block) {
        const float scale = stack.is_fp8()
                                ? scale_of(scales, range[row] / fp8_block, first / fp8_block)
                                : scale_of(scales, 0, 0);
        for (float& x : values[row].subspan(first, std::min(fp8_block, values.width() - first)))
          x *= scale;
      }
    }
    return values;
  }

  Index block_of(Index down, Index across) const {
    return down * ceil_div(spec().columns(), fp8_block) + across;
  }

  Rows read(const Positions& range) const {
    return scaled(range, [&](const auto& scales, Index down, Index across) {
      return scales[block_of(down, across)];
    });
  }
};

std::vector<ExpertStack> stacks_in(const Op& op) {
  if (const auto* experts = std::get_if<ExpertLinear>(&op)) return {experts->stack};
  std::vector<ExpertStack> stacks;
  for (const Weight& weight : weights_of(op)) stacks.push_back({weight});
  return stacks;
}

StoredMatrix matrix_in(const ModelGraph& graph, const NeededWeight& weight) {
  const std::vector<ExpertStack> all = stacks_in(graph[weight.first_use].op);
  const auto name_of = [](const ExpertStack& stack) { return stack.values.spec.name; };
  return {*std::ranges::find(all, weight.tensor, name_of), weight.expert.value_or(0)};
}

Rows mapped(Rows rows, const std::function<float(float)>& change) {
  std::ranges::transform(rows.values(), rows.values().begin(), change);
  return rows;
}

/// One matrix of the port, beside the model's.
class MatrixJudge {
 public:
  MatrixJudge(const ModelGraph& port, const ModelGraph& model, const NeededWeight& weight)
      : model_(model),
        node_(model[weight.first_use]),
        ours_(matrix_in(model, weight)),
        theirs_(matrix_in(port, weight)),
        is_copied_(ours_.spec().shape.size() == 1 || node_.as<RouterLogits>() != nullptr) {}

  /// Sets the error's detail and cause from the first slab that fails.
  WeightSums judge(WeightError& error) {
    WeightSums sums;
    const Index slab_rows = fp8_block * ceil_div(slab_elements, fp8_block * ours_.spec().columns());
    for (const Positions& slab : in_blocks(position_range(0, ours_.rows()), slab_rows)) {
      found_ = theirs_.read(slab);
      const Rows expected = ours_.read(slab);
      sums.add(found_.values(), expected.values());
      if (error.is_implausible) continue;
      error.detail = flaw_against(expected);
      error.is_implausible = !error.detail.empty();
      if (error.is_implausible) name_cause(expected, error);
    }
    return sums;
  }

 private:
  std::string flaw_against(const Rows& expected) const {
    return is_copied_ ? beyond_copying(found_, expected)
                      : beyond_quantising(found_, expected, ours_.has_scales());
  }
  bool fits(const Rows& candidate) const { return flaw_against(candidate).empty(); }

  void name_cause(const Rows& expected, WeightError& error) const {
    std::string other;
    const bool is_zero = std::ranges::count(found_.values(), 0.0F) == std::ssize(found_.values());
    std::string_view id = is_zero      ? "weight-zeroed"
                          : is_copied_ ? change_of_values(expected)
                                       : change_of_scales();
    if (id.empty() && !(other = other_tensor()).empty()) id = "weight-exchanged";
    if (id.empty() && !(other = other_expert()).empty()) id = "weight-experts-reordered";
    if (id.empty()) id = change_of_order();
    if (!other.empty()) error.detail += ", and equals " + other;
    if (!id.empty()) error.cause = &*std::ranges::find(conversion_faults(), id, &Fault::id);
  }

  std::string_view change_of_values(const Rows& expected) const {
    for (const oracle::Format type : {oracle::f32, oracle::bf16, oracle::f16}) {
      const auto fits_with = [&](float before, float after) {
        return fits(mapped(
            expected, [&](float x) { return static_cast<float>(type.round(x + before)) + after; }));
      };
      if (fits_with(0, 0) || fits_with(1, -1)) return "weight-narrowed";
      if (fits_with(1, 0)) return "weight-one-added";
      if (fits_with(0, -1)) return "weight-one-missing";
    }
    return "";
  }

  std::string_view change_of_scales() const {
    if (!ours_.has_scales()) return "";
    const auto fits_with = [&](const auto& scale_of) {
      return fits(ours_.scaled(found_.positions(), scale_of));
    };
    if (fits(ours_.codes(found_.positions()))) return "weight-scales-lost";
    if (fits_with([&](const auto& scales, Index down, Index across) {
          return 1 / scales[ours_.block_of(down, across)];
        })) {
      return "weight-scales-inverted";
    }
    // A grid can be mixed up with its transpose in either direction.
    const Index height = ceil_div(ours_.rows(), fp8_block);
    const bool is_transposed = fits_with([&](const auto& scales, Index down, Index across) {
                                 return scales[across * height + down];
                               }) ||
                               fits_with([&](const auto& scales, Index down, Index across) {
                                 const Index place = ours_.block_of(down, across);
                                 return scales[ours_.block_of(place % height, place / height)];
                               });
    return is_transposed ? "weight-scales-transposed" : "";
  }

  /// A few rows rule most candidates out.
  bool fits(const StoredMatrix& candidate) const {
    const Positions& slab = found_.positions();
    const Positions few(slab.begin(), slab.begin() + std::min(sought_rows, found_.size()));
    WeightSums sums;
    sums.add(found_.select(few).values(), candidate.read(few).values());
    return sums.relative_error() < 1 && fits(candidate.read(slab));
  }

  std::string other_tensor() const {
    for (const ModelNode& node : model_) {
      if (node.id.layer != node_.id.layer) continue;
      for (const ExpertStack& stack : stacks_in(node.op)) {
        const TensorSpec& spec = stack.values.spec;
        if (spec.shape == ours_.spec().shape && fits(StoredMatrix{stack, ours_.expert}))
          return "the model's " + spec.name;
      }
    }
    return "";
  }

  std::string other_expert() const {
    const Shape& shape = ours_.spec().shape;
    for (Index expert = 0; shape.size() == 3 && expert < shape[0]; ++expert) {
      if (fits(StoredMatrix{ours_.stack, expert}))
        return fmt::format("the model's expert {}", expert);
    }
    return "";
  }

  std::string_view change_of_order() const {
    const Index height = ours_.rows();
    const Index width = found_.width();
    if (height == 1 || height * width > whole_elements) return "";
    const Rows whole = ours_.read(position_range(0, height));
    // Transposed and then reshaped, or the other way round.
    for (const auto& [across, down] : {std::pair(height, width), std::pair(width, height)}) {
      Rows turned = found_;
      for (Index i = 0; i < std::ssize(turned.values()); ++i) {
        const Index place = found_.position(0) * width + i;
        turned.values()[i] = whole.values()[place % across * down + place / across];
      }
      if (fits(turned)) return "weight-transposed";
    }

    const auto error_against = [&](Index position, Index row) {
      WeightSums sums;
      sums.add(found_.at(position), whole[row]);
      return sums.squared_error;
    };
    const auto nearest_to = [&](Index position) {
      return std::ranges::min(whole.positions(), {},
                              [&](Index row) { return error_against(position, row); });
    };
    Positions moved = found_.positions();
    std::erase_if(moved, [&](Index position) {
      WeightSums sums;
      sums.add(found_.at(position), whole[position]);
      return sums.relative_error() < 1;
    });
    moved = sample(moved, sought_rows);
    Rows sources(moved, width);
    for (const Index position : moved)
      std::ranges::copy(whole[nearest_to(position)], sources.at(position).begin());
    const bool is_permuted =
        !moved.empty() &&
        beyond_quantising(found_.select(moved), sources, ours_.has_scales()).empty();
    return is_permuted ? "weight-rows-permuted" : "";
  }

  const ModelGraph& model_;
  const ModelNode& node_;
  StoredMatrix ours_;
  StoredMatrix theirs_;
  bool is_copied_;
  Rows found_;  // the present slab
};

/// A profile can accept the same narrowing as a fault of the op.
bool is_accepted(const WeightError& error, const Profile& profile) {
  if (error.cause == nullptr || error.cause->id != "weight-narrowed") return false;
  const std::string_view id =
      error.tensor.ends_with("router_bias") ? "router-bias-bf16" : "norm-weight-bf16";
  return std::ranges::count(profile.accepted, &fault_named(id), &Accepted::fault) > 0;
}

}  // namespace

std::vector<WeightError> judge_conversion(const Model& port, std::vector<NeededWeight> weights,
                                          const Profile& profile) {
  const Overlay& overlay = *overlay_of(port);
  std::erase_if(weights, [&](const NeededWeight& w) {
    return !overlay.supplies(w.tensor, w.expert.value_or(0));
  });
  const ModelGraph theirs = graph_of(port, 0);
  const ModelGraph ours = graph_of(*overlay.base(), 0);

  // A stack's experts are listed together.
  std::vector<WeightError> errors;
  for (auto first = weights.begin(); first != weights.end();) {
    const std::span tensor(first, std::find_if(first, weights.end(), [&](const NeededWeight& w) {
                             return w.tensor != first->tensor;
                           }));
    std::vector<WeightError> parts(tensor.size(), {first->tensor});
    std::vector<WeightSums> sums(tensor.size());
    parallel_for(std::ssize(tensor), [&](Index i) {
      sums[i] = MatrixJudge(theirs, ours, tensor[i]).judge(parts[i]);
      if (tensor[i].expert && parts[i].is_implausible)
        parts[i].detail = fmt::format("in expert {} {}", *tensor[i].expert, parts[i].detail);
    });
    const auto failed = std::ranges::find_if(parts, &WeightError::is_implausible);
    WeightError& error = errors.emplace_back(failed != parts.end() ? *failed : parts.front());
    if (is_accepted(error, profile)) error = {error.tensor};
    WeightSums total;
    for (const WeightSums& each : sums) total += each;
    error.relative_error = total.relative_error();
    first += std::ssize(tensor);
    port.source->release_pages();
  }
  return errors;
}

std::vector<NeededWeight> every_weight(const Model& model) {
  const ModelGraph graph = graph_of(model, 0);
  std::vector<NeededWeight> weights;
  std::set<std::string> listed;
  for (NodeId node = 0; node < std::ssize(graph); ++node) {
    for (const ExpertStack& stack : stacks_in(graph[node].op)) {
      const TensorSpec& spec = stack.values.spec;
      if (!listed.insert(spec.name).second) continue;
      if (spec.shape.size() < 3) weights.push_back({spec.name, {}, node});
      for (Index expert = 0; spec.shape.size() == 3 && expert < spec.shape[0]; ++expert) {
        weights.push_back({spec.name, expert, node});
      }
    }
  }
  return weights;
}

std::vector<std::string> not_given(const Model& port, const std::vector<NeededWeight>& weights) {
  std::vector<std::string> names;
  for (const NeededWeight& weight : weights) {
    if (!overlay_of(port)->supplies(weight.tensor, weight.expert.value_or(0)))
      names.push_back(weight.name());
  }
  return names;
}

Finding finding_for(const WeightError& error, TapId first_use) {
  Finding finding{
      .id = first_use,
      .tap = first_use.name(),
      .possible = {Verdict::wrong},
      .positions = {0},
      .expected = NAN,
      .found = NAN,
      .bound = NAN,
      .detail = fmt::format("the port's {} {}", error.tensor, error.detail),
      .relative_error = error.relative_error,
      .pattern = {"quantising does not explain that; if it is intended, use --trust-weights"},
      .replayed_from = {error.tensor}};
  if (error.cause != nullptr) finding.causes = {error.cause};
  return finding;
}

}  // namespace step5
