#include "ref_cuda/memory/layout.hpp"

#include <typeinfo>

#include "fixtures/described.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cuda/kernels/kernels.hpp"

namespace step5::cuda {
namespace {

using kernels::WeightFormat;

/// Bounds the host memory of an upload.
constexpr Index slab_bytes = Index{64} << 20;
constexpr Index cache_line_bytes = 128;

void require_exact(const Weight& weight, DType stored, DType wanted) {
  if (stored == wanted || size_of(stored) < size_of(wanted)) return;
  throw InputError("{} is {}, expected {} on the cuda back end", weight.spec.name, name_of(stored),
                   name_of(wanted));
}

void draw_plane(const Queue& queue, const Plane& plane, Index first_row, Index rows,
                std::byte* to) {
  const TensorSpec& spec = plane.stored.spec;
  const bool narrowed = plane.stored.narrowed && spec.type == DType::f32;
  const DType rounded_to = narrowed ? DType::bf16 : spec.type;
  require_exact(plane.stored, rounded_to, plane.type);
  const auto& source = static_cast<const SyntheticWeights&>(*plane.stored.source);
  kernels::draw(queue, source.distribution_of(spec), rounded_to, plane.type, rows * spec.columns(),
                to, first_row * spec.columns());
}

void copy_plane(const Queue& queue, const Plane& plane, Index first_row, Index rows,
                std::byte* to) {
  const bool padded = plane.is_padded();
  if (padded) check(cudaMemsetAsync(to, 0, rows * plane.pitch, queue.stream), "padding rows");
  const Index slab_rows = ceil_div(slab_bytes, plane.row_bytes);
  for (Index done = 0; done < rows; done += slab_rows) {
    const Matrix slab = plane.read(first_row + done, std::min(slab_rows, rows - done));
    std::byte* start = to + done * plane.pitch;
    check(padded
              ? cudaMemcpy2DAsync(start, plane.pitch, slab.data, plane.row_bytes, plane.row_bytes,
                                  slab.rows, cudaMemcpyHostToDevice, queue.stream)
              : cudaMemcpyAsync(start, slab.data, slab.bytes().size(), cudaMemcpyHostToDevice,
                                queue.stream),
          "copying weights to the device");
  }
}

}  // namespace

Matrix Plane::read(Index first_row, Index rows) const {
  Matrix matrix = stored.read(first_row, rows);
  require_exact(stored, matrix.type, type);
  if (matrix.type == type) return matrix;
  return make_matrix(type, matrix.floats(), matrix.columns);
}

MatrixLayout::MatrixLayout(const ExpertStack& weights)
    : weight(weights.values),
      format(weights.is_fp8()     ? WeightFormat::e4m3
             : weights.is_nvfp4() ? WeightFormat::nvfp4
                                  : WeightFormat::bf16),
      outputs(weight.spec.shape.end()[-2]),
      count(weight.spec.rows() / outputs) {
  const auto add_plane = [&](const Weight& stored, DType type) {
    const Index row_bytes = stored.spec.columns() * size_of(type);
    planes.push_back({stored, type, row_bytes, round_up(row_bytes, chunk_bytes), bytes});
    bytes += round_up(outputs * planes.back().pitch, cache_line_bytes);
  };
  if (format == WeightFormat::nvfp4) {
    const Nvfp4Tensors stored = nvfp4_tensors(weight.spec);
    add_plane({weight.source, stored.codes}, DType::u8);
    add_plane({weight.source, stored.block_scales}, DType::e4m3);
  } else {
    add_plane(weight, format == WeightFormat::e4m3 ? DType::e4m3 : DType::bf16);
  }
}

kernels::Matrices MatrixLayout::at(const std::byte* first, Index stored, Index stride) const {
  kernels::Matrices matrices{.format = format,
                             .outputs = outputs,
                             .values = {first, planes[0].pitch},
                             .count = stored,
                             .stride = stride};
  if (format == WeightFormat::nvfp4) {
    matrices.block_scales = {first + planes[1].offset, planes[1].pitch};
    matrices.block_scale_stride = stride;
  }
  return matrices;
}

void require_sound_scales(const MatrixLayout& layout, Index matrix) {
  if (layout.format != WeightFormat::nvfp4) return;
  const Index first_row = matrix * layout.outputs;
  const Matrix scales = layout.planes[1].read(first_row, layout.outputs);
  std::uint8_t largest = 0;
  for (const std::byte code : scales.bytes()) {
    largest = std::max<std::uint8_t>(largest, std::to_integer<std::uint8_t>(code) & 0x7F);
  }
  // These two have the messages.
  if (is_nan(decode_e4m3(largest))) layout.weight.read(first_row, layout.outputs);
  layout.weight.global_scale(matrix);
}

// Another subclass of SyntheticWeights may read something else.
bool is_drawn(const MatrixLayout& layout) {
  const WeightSource& source = *layout.weight.source;
  const bool generated =
      typeid(source) == typeid(SyntheticWeights) || typeid(source) == typeid(DescribedWeights);
  return generated && layout.planes.size() == 1 && !layout.planes[0].is_padded();
}

void load_matrix(const Queue& queue, const MatrixLayout& layout, Index matrix, std::byte* to) {
  const Index first_row = matrix * layout.outputs;
  if (is_drawn(layout)) return draw_plane(queue, layout.planes[0], first_row, layout.outputs, to);
  for (const Plane& plane : layout.planes) {
    copy_plane(queue, plane, first_row, layout.outputs, to + plane.offset);
  }
}

Index copied_bytes(const MatrixLayout& layout) {
  if (is_drawn(layout)) return 0;
  Index bytes = 0;
  for (const Plane& plane : layout.planes) bytes += layout.outputs * plane.row_bytes;
  return bytes;
}

}  // namespace step5::cuda
