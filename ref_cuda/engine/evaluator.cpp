// Single ops from and to host memory. Their inputs come from outside, so whatever a kernel would
// use as an index is checked here first.
#include <mutex>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/model/inputs.hpp"
#include "ref_cpu/scalar/attention.hpp"
#include "ref_cpu/scalar/indexer.hpp"
#include "ref_cpu/vector/cpu.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/engine/device_ops.hpp"

namespace step5::cuda {
namespace {

constexpr Index evaluator_slot_bytes = 1024 * mebibyte;

void require_ids(const Rows& ids, Index least, Index end) {
  for (Index row = 0; row < ids.size(); ++row) {
    for (const float id : ids[row]) {
      if (id >= static_cast<float>(least) && id < static_cast<float>(end)) continue;
      throw InputError("an id at position {} is {}, expected {} to {}", ids.position(row), id,
                       least, end - 1);
    }
  }
}

void require_keys(const std::vector<scalar::Segment>& segments, const Rows& keys,
                  const Rows& values) {
  for (const scalar::Segment& segment : segments) {
    for (const Index key : segment) {
      if (key == scalar::masked || (keys.contains(key) && values.contains(key))) continue;
      throw InputError("the history lacks position {}, expected every key that is attended to",
                       key);
    }
  }
}

/// The rows at `positions`, with zeros for those that are missing.
Rows with_gaps_filled(const Rows& rows, const Positions& positions) {
  Rows filled(positions, rows.width());
  for (Index row = 0; row < rows.size(); ++row) {
    if (!filled.contains(rows.position(row))) continue;
    std::ranges::copy(rows[row], filled.at(rows.position(row)).begin());
  }
  return filled;
}

/// Uploads each op's inputs in their types, and applies it.
class Uploader {
 public:
  explicit Uploader(DeviceOps& ops) : ops_(ops) {}

  /// Most ops take BF16 alone.
  template <class AnyOp, class... More>
  requires requires(DeviceOps ops, AnyOp op, std::conditional_t<true, Tensor, More>... more) {
    ops(op, more...);
  }
  Tensor operator()(const AnyOp& op, const More&... inputs) const {
    return ops_(op, bf16(inputs)...);
  }

  Tensor operator()(const RmsNorm& op, const Rows& x) const { return ops_(op, f32(x)); }
  Tensor operator()(const FinalNorm& op, const Rows& x) const { return ops_(op, f32(x)); }
  Tensor operator()(const Columns& op, const Rows& x) const { return ops_(op, f32(x)); }
  Tensor operator()(const TopExperts& op, const Rows& x) const { return ops_(op, f32(x)); }
  Tensor operator()(const SelectRegions& op, const Rows& x) const { return ops_(op, f32(x)); }

  Tensor operator()(const Add& op, const Rows& a, const Rows& b) const {
    return ops_(op, f32(a), f32(b));
  }

  Tensor operator()(const RoutedSum& op, const Rows& outputs, const Rows& weights) const {
    return ops_(op, bf16(outputs), f32(weights));
  }

  Tensor operator()(const RegionScores& op, const Rows& q, const Rows& weights,
                    const Rows& summaries) const {
    return ops_(op, bf16(q), f32(weights), bf16(summaries));
  }

  Tensor operator()(const Embed& op, const Rows& tokens) const {
    Rows column(tokens.positions(), 1);
    Rows images;
    for (Index row = 0; row < tokens.size(); ++row) {
      column[row][0] = tokens[row][0];
      const std::span<const float> values = image_row_in(tokens[row]);
      if (values.empty()) continue;
      Rows image({tokens.position(row)}, std::ssize(values));
      std::ranges::copy(values, image[0].begin());
      images.append(image);
    }
    Tensor y = ops_(op, ids(column, 0, op.table.spec.rows()));
    ops_.splice(images, op, y);
    return y;
  }

  Tensor operator()(const RouterWeights& op, const Rows& logits, const Rows& chosen) const {
    return ops_(op, f32(logits), ids(chosen, 0, logits.width()));
  }

  /// Only the experts that are used are read.
  Tensor operator()(const ExpertLinear& op, const Rows& x, const Rows& chosen) const {
    ops_.stream_experts({&op.stack, 1},
                        {evaluator_slot_bytes, std::max<Index>(2 * std::ssize(chosen.values()), 1)},
                        Transfer::staged);
    return ops_(op, bf16(x), ids(chosen, 0, op.stack.values.spec.shape[0]));
  }

  /// The complete regions are packed together, and get their ids back afterwards.
  Tensor operator()(const Summarize& op, const Rows& keys, const Rows& z) const {
    const Positions regions = scalar::complete_regions(keys.positions(), op.region);
    Positions tokens;
    for (const Index region : regions) {
      for (Index t = 0; t < op.region; ++t) tokens.push_back(region * op.region + t);
    }
    Tensor y = ops_(op, bf16(keys.select(tokens)), bf16(z.select(tokens)));
    y.places = Places(ops_.stream(), regions);
    return y;
  }

  Tensor operator()(const SlidingAttention& op, const Rows& q, const Rows& keys,
                    const Rows& values) const {
    for (const Index position : q.positions()) {
      require_keys(scalar::window_segments(position, op.window), keys, values);
    }
    return ops_(op, bf16(q), history(keys, keys), history(values, keys));
  }

  Tensor operator()(const SparseAttention& op, const Rows& q, const Rows& keys, const Rows& values,
                    const Rows& regions) const {
    const Tensor lists = ids(regions, -1, (Index{1} << 24) / op.region);
    require_shape(lists, q.size(), lists.width);
    for (Index row = 0; row < q.size(); ++row) {
      for (Index group = 0; group < op.heads.groups; ++group) {
        const auto list = part(regions[row], group, regions.width() / op.heads.groups);
        require_keys(scalar::region_segments(q.position(row), list, op.region), keys, values);
      }
    }
    return ops_(op, bf16(q), history(keys, keys), history(values, keys), lists);
  }

 private:
  Tensor bf16(const Rows& rows) const { return upload(ops_.stream(), rows, DType::bf16); }
  Tensor f32(const Rows& rows) const { return upload(ops_.stream(), rows, DType::f32); }

  Tensor ids(const Rows& rows, Index least, Index end) const {
    require_ids(rows, least, end);
    return upload(ops_.stream(), rows, DType::i32);
  }

  /// Consecutive rows over the whole span of the keys.
  Tensor history(const Rows& rows, const Rows& keys) const {
    if (keys.size() == 0) throw InputError("the history is empty, expected at least one key");
    const Positions span = position_range(keys.position(0), keys.positions().back() + 1);
    return rows.positions() == span ? bf16(rows) : bf16(with_gaps_filled(rows, span));
  }

  DeviceOps& ops_;
};

class DeviceEvaluator {
 public:
  explicit DeviceEvaluator(bool emulated) : ops_(emulated) {}

  Rows evaluate(const Op& op, const Inputs& inputs) {
    const std::lock_guard lock(mutex_);
    ops_.unload();  // an earlier op's source may be gone, and another have its address
    ops_.watch().reset();
    const auto compute = [&]<class AnyOp>(const AnyOp& known) {
      if constexpr (has_kernel<AnyOp>) {
        const Tensor result = spread(Uploader(ops_), known, inputs);
        ops_.watch().raise();
        return download(ops_.stream(), result);
      } else {
        return cpu::evaluator()(op, inputs);
      }
    };
    return std::visit(compute, op);
  }

 private:
  std::mutex mutex_;
  DeviceOps ops_;
};

}  // namespace

Evaluator evaluator(Dot16 mode) {
  return [shared = std::make_shared<DeviceEvaluator>(needs_emulation(mode))](
             const Op& op, const Inputs& inputs) { return shared->evaluate(op, inputs); };
}

}  // namespace step5::cuda
