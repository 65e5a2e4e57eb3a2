#include "conformance/port/kernels.hpp"

#include <array>

#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/model/dispatch.hpp"

namespace step5::port {
namespace {

using Floats = std::span<const float>;

float sequential_dot(Floats a, Floats b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0F);
}

float lanes_dot(Floats a, Floats b) {
  std::array<float, 16> lanes{};
  std::size_t k = 0;
  for (; k + 16 <= a.size(); k += 16) {
    for (int lane = 0; lane < 16; ++lane) lanes[lane] += a[k + lane] * b[k + lane];
  }
  return std::accumulate(lanes.begin(), lanes.end(), sequential_dot(a.subspan(k), b.subspan(k)));
}

Floats piece(Floats values, Index first, Index length) {
  return values.subspan(first, std::min(length, std::ssize(values) - first));
}

float truncating_dot(Floats a, Floats b) {
  float acc = 0;
  for (Index first = 0; first < std::ssize(a); first += 8) {
    const Floats part = piece(a, first, 8);
    const double sum = acc + std::inner_product(part.begin(), part.end(), &b[first], 0.0);
    constexpr std::uint64_t fp32_bits = ~std::uint64_t{0} << 29;
    acc = static_cast<float>(std::bit_cast<double>(std::bit_cast<std::uint64_t>(sum) & fp32_bits));
  }
  return acc;
}

/// 32 products a step, each cut to 13 bits below the largest of them and the accumulator.
float thirteen_bit_dot(Floats a, Floats b) {
  float acc = 0;
  for (Index first = 0; first < std::ssize(a); first += 32) {
    const Floats part = piece(a, first, 32);
    std::int32_t top = static_cast<std::int32_t>(bits_of(acc) & 0x7F800000);
    for (std::size_t k = 0; k < part.size(); ++k) {
      top = std::max(top, static_cast<std::int32_t>(bits_of(part[k] * b[first + k]) & 0x7F800000));
    }
    if (top == 0) continue;
    const float unit = float_from(top) * 0x1p-13F;
    const float per_unit = 1 / unit;
    auto units = static_cast<std::int32_t>(acc * per_unit);
    for (std::size_t k = 0; k < part.size(); ++k) {
      units += static_cast<std::int32_t>(part[k] * b[first + k] * per_unit);
    }
    acc = float_from(bits_of(static_cast<float>(units) * unit) & 0xFFFFFC00);
  }
  return acc;
}

float largest_magnitude(Floats x) {
  return std::max(std::abs(std::ranges::max(x, {}, fabsf)), oracle::least_magnitude);
}

/// Code · scale for each value. Integer codes round their ties away from zero, as C's roundf does.
void encode(const oracle::Coding& coding, std::span<float> x) {
  if (!coding.is_plain()) return oracle::encode_exact(coding, x);
  const auto top = static_cast<float>(coding.codes.saturation);
  const float global = coding.global_scale.value_or(largest_magnitude(x) / top /
                                                    static_cast<float>(coding.scale.saturation));
  const Index length = coding.block == 0 ? std::ssize(x) : coding.block;
  for (Index first = 0; first < std::ssize(x); first += length) {
    const auto block = x.subspan(first, std::min(length, std::ssize(x) - first));
    const float fitted = coding.block == 0 ? global : largest_magnitude(block) / top;
    const float scale = static_cast<float>(coding.scale.round(fitted / global)) * global;
    for (float& value : block) {
      const float ratio = scale == 0 ? 0 : value / (coding.codes_follow_rounding ? scale : fitted);
      const double tie_free = coding.codes == oracle::int8 ? std::round(ratio) : ratio;
      value = static_cast<float>(coding.codes.round(tie_free)) * scale;
    }
  }
}

Rows encoded(const oracle::Coding& coding, Rows x, Index width) {
  for (Index i = 0; !coding.is_none() && i < std::ssize(x.values()) / width; ++i) {
    encode(coding, part(x.values(), i, width));
  }
  return x;
}

}  // namespace

float Kernels::round(float x, oracle::Format format) const {
  return static_cast<float>(recipe.actual(format).round(x));
}

float Kernels::dot(Floats a, Floats b) const {
  if (style.summation == Summation::sequential) return sequential_dot(a, b);
  if (style.summation == Summation::truncating) return truncating_dot(a, b);
  if (style.summation == Summation::lanes) return lanes_dot(a, b);
  const Index length = ceil_div(std::ssize(a), 4);
  float sum = 0;
  for (Index first = (std::ssize(a) - 1) / length * length; first >= 0; first -= length) {
    sum += lanes_dot(piece(a, first, length), piece(b, first, length));
  }
  return sum;
}

float Kernels::reduced_dot(Floats a, Floats b, oracle::AllReduce reduce) const {
  if (reduce.format == oracle::f32) return dot(a, b);
  const Index length = ceil_div(std::ssize(a), reduce.ranks);
  double sum = 0;
  for (Index first = 0; first < std::ssize(a); first += length) {
    sum = reduce.format.round(
        sum + reduce.format.round(dot(piece(a, first, length), piece(b, first, length))));
  }
  return static_cast<float>(sum);
}

float Kernels::fp8_dot(Floats a, Floats b) const {
  return style.fp8_accumulator ? thirteen_bit_dot(a, b) : dot(a, b);
}

Rows Kernels::operator()(const oracle::ops::Linear& op, const Inputs& in) const {
  const Matrix w = op.weight.read();
  const Rows x = encoded(op.input, *in[0], w.columns);
  const oracle::ScaleGrid grid = op.scales(oracle::f32);
  Rows y(x.positions(), w.rows);
  const std::vector<float> bias = op.bias ? op.bias.floats() : std::vector<float>();
  parallel_for(ceil_div(w.rows, 64), [&](Index task) {
    for (Index n = 64 * task; n < std::min(64 * task + 64, w.rows); ++n) {
      std::vector<float> weights = grid.stored_row(w, n);
      if (op.weights != oracle::f32) {
        for (float& weight : weights) weight = round(weight, op.weights);
      }
      for (Index row = 0; row < x.size(); ++row) {
        const float sum = reduced_dot(x[row], weights, op.reduce) * grid(n, 0);
        y[row][n] = op.scale ? round(sum, oracle::bf16) * static_cast<float>(*op.scale) : sum;
        if (op.bias) y[row][n] = round(sum, op.before_bias) + bias[n];
      }
    }
  });
  return y;
}

Rows Kernels::operator()(const oracle::ops::ExpertLinear& op, const Inputs& in) const {
  const ExpertStack& stack = op.stack;
  const Index width = stack.inputs();
  const bool quantizes = op.has_fp8_inputs(recipe);
  const Rows inputs =
      encoded(quantizes ? oracle::Coding{} : op.input_coding(recipe), *in[0], width);
  const std::vector<ExpertBatch> batches = batches_by_expert(*in[1]);
  Rows y(in[0]->positions(), in[1]->width() * stack.outputs());

  parallel_for(std::ssize(batches), [&](Index task) {
    const oracle::ScaleGrid weight_scales = op.scales_of(batches[task].expert);
    const Matrix stored = stack.values_of(batches[task].expert);
    std::vector<float> weights;
    for (Index n = 0; n < stored.rows; ++n) {
      const std::vector<float> row = weight_scales.stored_row(stored, n);
      weights.insert(weights.end(), row.begin(), row.end());
    }
    for (const Assignment use : batches[task].uses) {
      const auto output = part(y[use.row], use.slot, stack.outputs());
      for (Index first = 0; first < width; first += fp8_block) {
        const Floats block = piece(input_of(inputs, use, width), first, fp8_block);
        std::vector<float> codes(block.begin(), block.end());
        float scale = 1;
        if (quantizes) {
          scale = activation_scale(std::abs(std::ranges::max(block, {}, fabsf)));
          for (float& x : codes)
            x = style.divides_by_scale ? fp8(x / scale) : quantize_activation(x, scale);
        }
        for (Index n = 0; n < stack.outputs(); ++n) {
          const Floats row = piece(part(Floats(weights), n, width), first, fp8_block);
          const float sum = quantizes ? fp8_dot(codes, row) : dot(codes, row);
          output[n] += sum * scale * weight_scales(n, first / fp8_block);
        }
      }
    }
  });
  return y;
}

Rows Kernels::operator()(const oracle::ops::RegionScores& op, const Inputs& in) const {
  const Heads& heads = op.indexer.heads;
  const Rows& q = *in[0];
  const bool in_fp8 = recipe.actual(op.query) == oracle::e4m3;
  Rows y(q.positions(), heads.groups * op.regions);
  parallel_for(q.size(), [&](Index row) {
    for (Index head = heads.count - 1; head >= 0; --head) {
      std::vector<float> query;
      for (const float x : part(q[row], head, heads.dim)) query.push_back(round(x, op.query));
      for (Index region = 0; region < q.position(row) / op.indexer.region; ++region) {
        const float match =
            in_fp8 ? fp8_dot(query, in[2]->at(region)) : dot(query, in[2]->at(region));
        for (Index group = 0; group < heads.groups; ++group) {
          if (!op.sums_all_heads && group != head / heads.per_group()) continue;
          y[row][group * op.regions + region] +=
              (op.relu ? std::max(match, 0.0F) : match) * (*in[1])[row][head];
        }
      }
    }
  });
  return y;
}

// The usual online softmax: one running maximum, and everything rescaled when it moves.
void Kernels::attend(Floats query, float scale, oracle::Format format,
                     const std::vector<Floats>& keys, const std::vector<Floats>& values,
                     std::span<float> head) const {
  float top = -infinity();
  float total = 0;
  for (Index first = 0; first < std::ssize(keys); first += style.attention_tile) {
    std::vector<float> scores(std::min(style.attention_tile, std::ssize(keys) - first));
    for (Index j = 0; j < std::ssize(scores); ++j) {
      scores[j] = round(round(dot(query, keys[first + j]), format) * scale, format);
    }
    const float new_top = std::max(top, std::ranges::max(scores));
    const float fade = std::exp(std::exchange(top, new_top) - new_top);
    total *= fade;
    for (float& x : head) x *= fade;
    for (Index j = 0; j < std::ssize(scores); ++j) {
      const float e = std::exp2((scores[j] - top) * 1.442695F);
      const float weight = style.rounds_weights ? round(e, oracle::bf16) : e;
      total += e;
      for (std::size_t d = 0; d < head.size(); ++d) head[d] += weight * values[first + j][d];
    }
  }
  for (float& x : head) x *= 1 / total;
}

Rows Kernels::operator()(const oracle::ops::Attention& op, const Inputs& in) const {
  const Rows q = encoded(op.queries, *in[0], op.heads.dim);
  const Rows cached_keys = encoded(op.keys, *in[1], op.heads.dim);
  const Rows cached_values = encoded(op.values, *in[2], op.heads.dim);
  const std::vector<float> scales = op.scales();
  Rows y(q.positions(), q.width());
  parallel_for(q.size(), [&](Index row) {
    const Index position = q.position(row);
    for (Index head = 0; head < op.heads.count; ++head) {
      const Index group = op.group_of(head);
      std::vector<Floats> keys;
      std::vector<Floats> values;
      for (Index key = op.earliest(position); key <= op.latest(position); ++key) {
        if (op.region &&
            part((*in[3])[row], group, in[3]->width() / op.heads.groups)[key / *op.region] == 0)
          continue;
        keys.push_back(part(cached_keys.at(key), group, op.heads.dim));
        values.push_back(part(cached_values.at(key), group, op.heads.dim));
      }
      attend(part(q[row], head, op.heads.dim), scales[head], op.scores, keys, values,
             part(y[row], head, op.heads.dim));
    }
  });
  return y;
}

}  // namespace step5::port
