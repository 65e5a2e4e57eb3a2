#include "ref_cuda/bench/drawn_matrices.hpp"

#include "fixtures/synthetic.hpp"
#include "ref_cuda/kernels/kernels.hpp"

namespace step5::cuda {

DrawnMatrices::DrawnMatrices(const Stream& stream, const std::string& name,
                             kernels::WeightFormat format, const Shape& shape)
    : stream_(stream),
      values_{name, format == kernels::WeightFormat::e4m3 ? DType::e4m3 : DType::bf16, shape} {
  const Index outputs = shape.end()[-2];
  const auto draw_scales = [&](const TensorSpec& spec) {
    return reinterpret_cast<const float*>(draw(spec, 1, 0.2).data);
  };
  on_device_ = {.format = format, .outputs = outputs, .count = values_.rows() / outputs};
  if (format == kernels::WeightFormat::nvfp4) {
    const Nvfp4Tensors stored = nvfp4_tensors(values_);
    on_device_.values = draw(stored.codes, 0, 1);
    on_device_.block_scales = draw(stored.block_scales, 1, 0.25);
    on_device_.scales = draw_scales(stored.global_scales);
  } else {
    on_device_.values = draw(values_, 0, 1);
  }
  if (format == kernels::WeightFormat::e4m3) {
    fp8_scales_ = {
        name + "_scale",
        DType::f32,
        {on_device_.count, ceil_div(outputs, fp8_block), ceil_div(shape.back(), fp8_block)}};
    on_device_.scales = draw_scales(fp8_scales_);
  }
  on_device_.stride = outputs * on_device_.values.pitch;
  on_device_.block_scale_stride = outputs * on_device_.block_scales.pitch;
  stream.wait();  // kernels fetch weights ahead
}

std::vector<kernels::Projection> DrawnMatrices::cut(std::span<const Index> outputs, Index rows,
                                                    Bf16* y) const {
  std::vector<kernels::Projection> projections;
  kernels::Matrices part = on_device_;
  for (const Index count : outputs) {
    part.outputs = count;
    projections.push_back({part, y});
    part.values.data = part.values.row(count);
    part.block_scales.data = part.block_scales.row(count);
    y += rows * count;
  }
  return projections;
}

ExpertStack DrawnMatrices::on_host() const {
  return {
      {.source = this, .spec = values_, .nvfp4 = on_device_.format == kernels::WeightFormat::nvfp4},
      {on_device_.format == kernels::WeightFormat::e4m3 ? this : nullptr, fp8_scales_}};
}

Matrix DrawnMatrices::read(const TensorSpec& spec, Index first_row, Index rows) const {
  const Index row_bytes = spec.columns() * size_of(spec.type);
  const auto bytes = std::make_shared<std::vector<std::byte>>(rows * row_bytes);
  stream_.read(tensors_.at(spec.name).from(first_row * row_bytes), *bytes);
  return {spec.type, rows, spec.columns(), bytes->data(), bytes};
}

Operand DrawnMatrices::draw(const TensorSpec& spec, double mean, double deviation) {
  const Memory& memory = tensors_[spec.name] = stream_.allocate(spec.bytes());
  const DType type =
      spec.type == DType::u8 ? DType::e4m3 : spec.type;  // any bytes will do as codes
  kernels::draw(stream_.queue(), distribution(default_seed, spec.name, mean, deviation), type, type,
                spec.elements(), memory.as());
  return {memory.as(), spec.columns() * size_of(spec.type)};
}

}  // namespace step5::cuda
