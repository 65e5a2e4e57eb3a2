// The work on single rows, written once for the host and the device. A task is called for each of
// its items with a team of 32 lanes, which is a warp or a loop of vector instructions:
//
//   team.each(n, f)   calls f(0) … f(n − 1), in any order
//   team.sum(n, f)    adds them up as a norm does: by lane, and then the lanes in halves
//   team.most(n, f)   the largest of them
//   team.sync()       makes what the lanes wrote visible to the others
#pragma once

#include <variant>

#include "ref_cpu/formats/math.hpp"
#include "ref_cpu/formats/series.hpp"
#include "ref_cpu/fp32/rounding.hpp"

namespace step5::fp32 {

/// Rows in a machine's memory: evenly spaced, or listed one by one.
struct Source {
  const float* first = nullptr;
  Index stride = 0;
  const float* const* table = nullptr;

  STEP5_HOST_DEVICE bool is_none() const { return first == nullptr && table == nullptr; }
  STEP5_HOST_DEVICE const float* operator[](Index row) const {
    return table != nullptr ? table[row] : first + row * stride;
  }
};

/// Rows of `count` equal parts, such as heads. The items are the parts of all rows.
struct Parts {
  Source rows;
  int width = 0;  ///< of a part
  int count = 1;

  STEP5_HOST_DEVICE const float* operator[](Index item) const {
    return rows[item / count] + item % count * width;
  }
};

/// Shakes and rounds. `y` may be `x`.
struct Settle {
  Parts x;
  float* y;
  Shake shake;
  Rounding output;
  Rounding cell;  ///< each value stands for any that this format rounds to it

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index item) const {
    const float* in = x[item];
    float* out = y + item * x.width;
    if (shake.key == 0) return team.each(x.width, [&](int i) { out[i] = output(in[i]); });
    const float total = team.sum(x.width, [&](int i) { return fabsf(in[i]); });
    const float typical = total / static_cast<float>(x.width);
    const float blur = cell.is_none() ? 0.0F : 0.5F;
    team.each(x.width, [&](int i) {
      const float unknown = blur * cell.step(in[i]) * jitter(~shake.key, i, in[i] + total);
      out[i] = output(shake(i, in[i], typical) + unknown);
    });
  }
};

/// Quantises and widens again: each value becomes code · block scale · global scale.
struct Quantize {
  Parts x;
  float* y;
  Rounding codes;
  int block;  ///< 0 for no block scale
  Rounding scale;
  bool codes_follow_rounding;
  float global_scale;  ///< 0 for the one that fits the part
  Shake shake;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index item) const {
    const float* in = x[item];
    float* out = y + item * x.width;
    const auto largest = [&](int first, int count) {
      return maximum(team.most(count, [&](int i) { return fabsf(in[first + i]); }), 1e-10F);
    };
    const float global = global_scale != 0
                             ? global_scale
                             : largest(0, x.width) / (codes.saturation * scale.saturation);
    const int length = block == 0 ? x.width : block;
    for (int first = 0; first < x.width; first += length) {
      const int count = x.width - first < length ? x.width - first : length;
      const float fitted = block == 0 ? global : largest(first, count) * (1 / codes.saturation);
      const float kept = scale.is_none() ? fitted : scale(shake(first, fitted / global)) * global;
      const float inverse = kept == 0 ? 0 : 1 / (codes_follow_rounding ? kept : fitted);
      team.each(count, [&](int i) {
        out[first + i] = codes(shake(first + i, in[first + i] * inverse)) * kept;
      });
    }
  }
};

/// RoPE's table: for each position, its cosines and then its sines.
struct Turns {
  const Index* positions;
  const float* frequencies;
  int pairs;
  Rounding table;
  float* y;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index row) const {
    team.each(pairs, [&](int j) {
      const float angle = static_cast<float>(positions[row]) * frequencies[j];
      const SineCosine turn = taylor::sine_cosine(angle);
      y[2 * row * pairs + j] = table(static_cast<float>(turn.cosine));
      y[(2 * row + 1) * pairs + j] = table(static_cast<float>(turn.sine));
    });
  }
};

/// Normalises each part, and rotates it if there are `pairs`.
struct Normalize {
  Parts x;
  float* y;
  const float* scales;  ///< null to leave the norm out
  const float* bias;
  float eps;
  bool subtracts_mean;
  bool divides_by_deviation;
  Rounding input;

  const float* turns;
  int pairs;
  bool adjacent_pairs;
  Shake shake;
  Rounding before_rope;
  Rounding rope_products;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index item) const {
    const float* in = x[item];
    float* out = y + item * x.width;
    team.each(x.width, [&](int i) { out[i] = input(in[i]); });
    if (scales != nullptr) normalize(team, out);
    if (pairs == 0) return;
    team.each(x.width, [&](int i) { out[i] = before_rope(shake(i, out[i])); });
    team.sync();
    const float* cosines = turns + item / x.count * 2 * pairs;
    const auto turn = [&](int j, float& a, float& b) {
      const float first = rope_products(a * cosines[j]) - rope_products(b * cosines[pairs + j]);
      b = rope_products(a * cosines[pairs + j]) + rope_products(b * cosines[j]);
      a = first;
    };
    if (adjacent_pairs)
      return team.each(pairs, [&](int j) { turn(j, out[j + j], out[j + j + 1]); });
    team.each(pairs, [&](int j) { turn(j, out[j], out[j + pairs]); });
  }

  template <class Team>
  STEP5_HOST_DEVICE void normalize(Team team, float* out) const {
    const auto count = static_cast<float>(x.width);
    const float mean = team.sum(x.width, [&](int i) { return out[i]; }) / count;
    const float centre = divides_by_deviation ? mean : 0;
    const float squares =
        team.sum(x.width, [&](int i) { return (out[i] - centre) * (out[i] - centre); });
    const float factor = 1 / sqrtf(squares / count + eps);
    const float shift = subtracts_mean ? mean : 0;
    team.each(x.width, [&](int i) { out[i] = (out[i] - shift) * factor * scales[i] + bias[i]; });
  }
};

struct GateHeads {
  Parts x;
  Source gates;
  float* y;
  Shake shake;
  Rounding gate;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index item) const {
    const float* in = x[item];
    const float by = gate(shake(0, sigmoid(gates[item / x.count][item % x.count])));
    team.each(x.width, [&](int i) { y[item * x.width + i] = in[i] * by; });
  }
};

struct AddRows {
  Source a;
  Source b;
  float* y;
  int width;
  float b_factor;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index row) const {
    const float* first = a[row];
    const float* second = b[row];
    team.each(width, [&](int i) { y[row * width + i] = first[i] + second[i] * b_factor; });
  }
};

struct Activate {
  Source gates;
  Source ups;
  float* y;
  int width;
  float limit;
  bool clamps_before_silu;
  Rounding silu;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index row) const {
    const float* gate = gates[row];
    const float* up = ups[row];
    const float early_limit = clamps_before_silu ? limit : HUGE_VALF;
    team.each(width, [&](int i) {
      const float g = minimum(gate[i], early_limit);
      y[row * width + i] = minimum(silu(g * sigmoid(g)), limit) * clamp(up[i], -limit, limit);
    });
  }
};

/// x · sigmoid(slope · x · (1 + cubic · x²))
struct Gelu {
  Source x;
  float* y;
  int width;
  float slope;
  float cubic;
  Shake shake;
  Rounding steps;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index row) const {
    const float* in = x[row];
    team.each(width, [&](int i) {
      const float argument = steps(slope * in[i] * (1 + cubic * in[i] * in[i]));
      y[row * width + i] = in[i] * steps(shake(0, sigmoid(argument)));
    });
  }
};

/// The weighted sum of a row's parts, which is rounded and then multiplied by `late_factor`.
struct MixParts {
  Parts x;
  Source weights;
  float* y;
  float late_factor;
  Rounding early;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index row) const {
    float* out = y + row * x.width;
    team.each(x.width, [&](int i) { out[i] = 0; });
    for (int slot = 0; slot < x.count; ++slot) {
      const float* in = x[row * x.count + slot];
      const float weight = weights[row][slot] / late_factor;
      team.each(x.width, [&](int i) { out[i] += in[i] * weight; });
    }
    team.each(x.width, [&](int i) { out[i] = early(out[i]) * late_factor; });
  }
};

/// Multiplies each row by its row of factors, which repeats after `period` columns.
struct ScaleColumns {
  Source x;
  Source factors;
  float* y;
  int width;
  int period;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index row) const {
    const float* by = factors[row];
    for (int first = 0; first < width; first += period) {
      const float* in = x[row] + first;
      team.each(period, [&](int i) { y[row * width + first + i] = in[i] * by[i]; });
    }
  }
};

/// For each region, the mean of its keys under softmax(z), dimension by dimension.
struct SummarizeRegions {
  Source keys;
  Source z;
  float* y;
  int width;
  int region;
  bool plain_mean;
  Shake shake;
  Rounding first_rounding;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index item) const {
    const Index first = item * region;
    team.each(width, [&](int d) {
      float top = -HUGE_VALF;
      for (int t = 0; t < region; ++t) top = maximum(top, z[first + t][d]);
      float total = 0;
      float weighted = 0;
      for (int t = 0; t < region; ++t) {
        const float e = plain_mean ? 1 : exponential(z[first + t][d] - top);
        total += e;
        weighted += e * keys[first + t][d];
      }
      y[item * width + d] = first_rounding(shake(d, weighted / total));
    });
  }
};

/// A score that ReLU has made zero can hold, in this unit, how far the matches are from zero: the
/// largest one, times the weight that a group's heads have together.
constexpr float margin_unit = 0x1p-100F;

/// Region scores from query · summary. The items are the groups of all rows.
struct SumMatches {
  const float* matches;  ///< [row, head, pitch]
  int pitch;
  Source weights;
  const Index* positions;
  float* y;  ///< [row, group, regions]
  int heads;
  int groups;
  int regions;
  int region;
  bool relu;
  bool sums_all_heads;
  bool notes_margins;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index item) const {
    const Index row = item / groups;
    float* out = y + item * regions;
    const int count = sums_all_heads ? heads : heads / groups;
    const int first = sums_all_heads ? 0 : static_cast<int>(item % groups) * count;
    const float floor = relu ? 0 : -HUGE_VALF;
    const auto past = static_cast<int>(positions[row] / region);
    const float* match = matches + (row * heads + first) * pitch;
    const float* weight = weights[row];
    team.each(regions, [&](int i) { out[i] = 0; });
    for (int head = 0; head < count; ++head) {
      team.each(past, [&](int i) {
        out[i] += maximum(match[head * pitch + i], floor) * weight[first + head];
      });
    }
    if (!notes_margins || !relu) return;
    const float squares = team.sum(heads, [&](int head) { return weight[head] * weight[head]; });
    const float unit = sqrtf(squares / static_cast<float>(groups)) * margin_unit;
    team.each(past, [&](int i) {
      float top = match[i];
      for (int head = 1; head < count; ++head) top = maximum(top, match[head * pitch + i]);
      if (top < 0) out[i] = top * unit;
    });
  }
};

/// One position's scores for all heads, over consecutive keys.
struct Query {
  float* scores;  ///< [head, pitch]
  int pitch;
  int first;  ///< the keys that the position may see
  int end;
  int first_position;   ///< of key `first`
  const float* chosen;  ///< [group, regions], 1 for a member; null if all are
};

/// Turns scores into attention's weights, in place. The items are the heads of all queries.
struct Softmax {
  const Query* queries;
  const float* scales;
  const int* groups;  ///< of each head
  int heads;
  int regions;
  int region;
  Rounding rounding;
  Shake of_scores;
  Shake of_weights;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index item) const {
    const Query query = queries[item / heads];
    const Index head = item % heads;
    float* row = query.scores + head * query.pitch;
    float* s = row + query.first;
    const int count = query.end - query.first;
    const float scale = scales[head];
    team.each(query.first, [&](int j) { row[j] = 0; });
    team.each(query.pitch - query.end, [&](int j) { s[count + j] = 0; });
    team.each(count, [&](int j) { s[j] = rounding(rounding(of_scores(0, s[j])) * scale); });
    if (query.chosen != nullptr) {
      const float* chosen = query.chosen + Index{groups[head]} * regions;
      team.each(count, [&](int j) {
        if (chosen[(query.first_position + j) / region] == 0) s[j] = -HUGE_VALF;
      });
    }
    const float top = team.most(count, [&](int j) { return s[j]; });
    team.each(count, [&](int j) { s[j] = exponential(s[j] - top); });
    const float inverse = 1 / team.sum(count, [&](int j) { return s[j]; });
    team.each(count, [&](int j) { s[j] = of_weights(j, s[j] * inverse); });
  }
};

/// How much each element counts in a row's squared error: 1, or less for one that is far larger
/// than the rest. A few massive activations, or their roundings, would otherwise be all that shows.
struct Weigh {
  Source x;
  Source origin;  ///< the part of x that is only carried along; may be none
  float* y;
  int width;
  Rounding x_storage;
  Rounding origin_storage;
  float cap;  ///< as a multiple of the magnitudes' geometric mean

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index row) const {
    const float* in = x[row];
    const float* carried = origin.is_none() ? in : origin[row];
    const float share = origin.is_none() ? 0 : 1;
    float* out = y + row * width;
    // A step of a storage format counts as the magnitude at which BF16 has that step.
    team.each(width, [&](int i) {
      const float step = maximum(x_storage.step(in[i]), share * origin_storage.step(carried[i]));
      out[i] = in[i] == 0 ? 0 : maximum(fabsf(in[i] - share * carried[i]), 128 * step);
    });
    const float count = team.sum(width, [&](int i) { return out[i] == 0 ? 0.0F : 1.0F; });
    // A float's bits are nearly linear in its logarithm.
    const float logs = team.sum(width, [&](int i) {
      return static_cast<float>(static_cast<std::int32_t>(bits_of(out[i]) >> 16));
    });
    const auto mean = static_cast<std::uint32_t>(count > 0 ? logs / count : 0);
    const float limit = cap * float_from(mean << 16);
    team.each(width, [&](int i) {
      const float weight = out[i] > limit ? limit / out[i] : 1;
      out[i] = weight * weight;
    });
  }
};

/// For each part of u = a − b, writes Σ w·u·u and Σ w·u·v, where v = c − d. `b`, `c`, `d` and `w`
/// have one part a row. `b` and `w` may be none, and so may `c` with `d`.
struct Dots {
  Parts a;
  Source b, c, d, w;
  float* y;

  template <class Team>
  STEP5_HOST_DEVICE void operator()(Team team, Index item) const {
    const Index row = item / a.count;
    const float* first = a[item];
    const auto or_first = [&](const Source& rows) { return rows.is_none() ? first : rows[row]; };
    const float* second = or_first(b);
    const float* third = or_first(c);
    const float* fourth = or_first(d);
    const float* weights = or_first(w);
    const float subtracted = b.is_none() ? 0 : 1;
    const bool is_even = w.is_none();
    const auto u = [&](int i) { return first[i] - subtracted * second[i]; };
    const auto weighted = [&](int i) {
      const float weight = weights[i];
      return (is_even ? 1 : weight) * u(i);
    };
    const float squares = team.sum(a.width, [&](int i) { return weighted(i) * u(i); });
    const float products =
        team.sum(a.width, [&](int i) { return weighted(i) * (third[i] - fourth[i]); });
    team.each(2, [&](int i) { y[2 * item + i] = i == 0 ? squares : products; });
  }
};

using Task =
    std::variant<Settle, Quantize, Turns, Normalize, GateHeads, AddRows, Activate, MixParts,
                 ScaleColumns, SummarizeRegions, SumMatches, Softmax, Weigh, Dots, Gelu>;

}  // namespace step5::fp32
