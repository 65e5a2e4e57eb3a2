#include "golden/converter/quantizer.hpp"

#include <algorithm>

#include "ref_cpu/base/clones.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/formats/nvfp4.hpp"

namespace step5::converter {
namespace {

constexpr Index stripe_rows = 16;

/// One matrix of a projection.
struct SourceMatrix {
  SourceMatrix(const Projection& projection, Index index)
      : values(projection.values.read(index * projection.outputs(), projection.outputs())) {
    if (projection.fp8_scales) {
      scales = ExpertStack{projection.values, projection.fp8_scales}.scales_of(index);
    }
  }

  const std::uint8_t* codes(Index row) const {
    return reinterpret_cast<const std::uint8_t*>(values.row_bytes(row));
  }
  /// Null for BF16.
  const float* scales_of(Index row) const {
    if (scales.empty()) return nullptr;
    return &scales[row / fp8_block * ceil_div(values.columns, fp8_block)];
  }

  Matrix values;
  std::vector<float> scales;
};

std::uint16_t bf16_at(const std::uint8_t* codes, Index k) {
  std::uint16_t code = 0;
  std::memcpy(&code, codes + 2 * k, sizeof code);
  return code;
}

/// The largest |w|, or NaN. In both formats the codes are ordered as their sizes, with NaN last.
STEP5_CLONES float row_magnitude(const std::uint8_t* codes, const float* scales, Index columns) {
  if (scales == nullptr) {
    std::uint16_t most = 0;
    for (Index k = 0; k < columns; ++k) {
      most = std::max<std::uint16_t>(most, bf16_at(codes, k) & 0x7FFF);
    }
    return decode_bf16(most);
  }
  float largest = 0;
  for (Index first = 0; first < columns; first += fp8_block) {
    const Index end = std::min(first + fp8_block, columns);
    std::uint8_t most = 0;
    for (Index k = first; k < end; ++k) most = std::max<std::uint8_t>(most, codes[k] & 0x7F);
    largest = maximum(largest, decode_e4m3(most) * fabsf(scales[first / fp8_block]));
  }
  return largest;
}

STEP5_CLONES void dequantize_row(const std::uint8_t* codes, const float* scales, Index columns,
                                 float* __restrict w) {
  if (scales == nullptr) {
    for (Index k = 0; k < columns; ++k) w[k] = decode_bf16(bf16_at(codes, k));
    return;
  }
  for (Index first = 0; first < columns; first += fp8_block) {
    const Index end = std::min(first + fp8_block, columns);
    const float scale = scales[first / fp8_block];
    for (Index k = first; k < end; ++k) w[k] = decode_e4m3(codes[k]) * scale;
  }
}

void for_each_stripe(Index rows, const std::function<void(Index first, Index end)>& body) {
  parallel_for(ceil_div(rows, stripe_rows), [&](Index stripe) {
    body(stripe * stripe_rows, std::min((stripe + 1) * stripe_rows, rows));
  });
}

QuantizationError quantize_matrix(const SourceMatrix& matrix, float g, std::uint8_t* codes,
                                  std::uint8_t* block_scales) {
  const Index columns = matrix.values.columns;
  std::vector<QuantizationError> errors(matrix.values.rows);
  for_each_stripe(matrix.values.rows, [&](Index first, Index end) {
    std::vector<float> w(columns);
    for (Index row = first; row < end; ++row) {
      dequantize_row(matrix.codes(row), matrix.scales_of(row), columns, w.data());
      errors[row] = quantize_nvfp4(w, g, codes + row * columns / 2,
                                   block_scales + row * columns / nvfp4_block);
    }
  });
  QuantizationError total;
  for (const QuantizationError& error : errors) total.include(error);
  return total;
}

std::string place_of(const Projection& projection, Index matrix, Index row) {
  if (projection.values.spec.shape.size() == 2) return fmt::format("row {}", row);
  return fmt::format("row {} of expert {}", row, matrix);
}

}  // namespace

void Quantizer::check_scales(const Projection& projection) const {
  if (!projection.fp8_scales) return;
  const TensorSpec& spec = projection.fp8_scales.spec;
  const std::vector<float> scales = projection.fp8_scales.floats();
  const auto bad = std::ranges::find_if_not(scales, is_finite);
  if (bad == scales.end()) return;
  const Index row = (bad - scales.begin()) / spec.columns();
  throw InputError("{}: tensor {} has {} in {}, expected finite scales",
                   hooks_.origin_of(spec.name), spec.name, is_nan(*bad) ? "NaN" : "infinity",
                   place_of(projection, row / spec.shape[1], row % spec.shape[1]));
}

const std::vector<float>& Quantizer::magnitudes(const Projection& projection) {
  const std::string& name = projection.name();
  if (const auto known = magnitudes_.find(name); known != magnitudes_.end()) return known->second;

  std::vector<float> result;
  std::vector<float> of_rows(projection.outputs());
  for (Index index = 0; index < projection.matrices(); ++index) {
    const SourceMatrix matrix(projection, index);
    for_each_stripe(matrix.values.rows, [&](Index first, Index end) {
      for (Index row = first; row < end; ++row) {
        of_rows[row] =
            row_magnitude(matrix.codes(row), matrix.scales_of(row), matrix.values.columns);
      }
    });
    if (const auto bad = std::ranges::find_if_not(of_rows, is_finite); bad != of_rows.end()) {
      throw InputError("{}: tensor {} has {} in {}, expected finite weights",
                       hooks_.origin_of(name), name, is_nan(*bad) ? "NaN" : "infinity",
                       place_of(projection, index, bad - of_rows.begin()));
    }
    result.push_back(std::ranges::max(of_rows));
    hooks_.advance(0);
  }
  return magnitudes_[name] = std::move(result);
}

std::vector<float> Quantizer::global_scales(const Target& target) {
  std::vector<float> scales = magnitudes(target.own);
  const std::vector<float> others = target.partner.values ? magnitudes(target.partner) : scales;
  for (std::size_t i = 0; i < scales.size(); ++i) {
    scales[i] = nvfp4_global_scale(std::max(scales[i], others[i]));
  }
  return scales;
}

TensorReport Quantizer::quantize(const Target& target, const Sink& sink) {
  const Projection& projection = target.own;
  const Nvfp4Tensors stored = nvfp4_tensors(projection.values.spec);
  const std::vector<float> g = global_scales(target);
  sink(stored.global_scales.name, std::as_bytes(std::span(g)));
  const std::vector<float> uncalibrated(g.size(), 1.0F);
  sink(target.results().back().name, std::as_bytes(std::span(uncalibrated)));

  std::vector<std::uint8_t> codes(projection.outputs() * stored.codes.columns());
  std::vector<std::uint8_t> block_scales(projection.outputs() * stored.block_scales.columns());
  QuantizationError total;
  double worst = 0;
  for (Index index = 0; index < projection.matrices(); ++index) {
    const SourceMatrix matrix(projection, index);
    const QuantizationError error =
        quantize_matrix(matrix, g[index], codes.data(), block_scales.data());
    total.include(error);
    worst = std::max(worst, error.relative());
    sink(stored.codes.name, std::as_bytes(std::span(codes)));
    sink(stored.block_scales.name, std::as_bytes(std::span(block_scales)));
    hooks_.advance(std::ssize(matrix.values.bytes()));
  }
  return {projection.name(),
          projection.fp8_scales ? "FP8" : "BF16",
          projection.values.spec.elements(),
          total.relative(),
          worst,
          total.largest};
}

}  // namespace step5::converter
