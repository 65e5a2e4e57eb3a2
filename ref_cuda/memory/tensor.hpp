// Rows on the device: the values of the CUDA executor.
#pragma once

#include "ref_cpu/formats/dtype.hpp"
#include "ref_cpu/model/rows.hpp"
#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {

/// The positions of a tensor's rows. Cheap to copy.
class Places {
 public:
  Places() = default;
  Places(Index first, Index count) : first_(first), count_(count) {}
  Places(const Stream& stream, const Positions& positions);

  Index size() const { return count_; }
  Index first() const { return first_; }
  Index last() const { return scattered_ ? scattered_->host.back() : first_ + count_ - 1; }
  bool consecutive() const { return scattered_ == nullptr; }

  /// The row at a position that is among these.
  Index row_of(Index position) const;
  Positions on_host() const;
  RowPositions on_device() const;

 private:
  struct Scattered {
    Positions host;
    Memory device;
  };

  Index first_ = 0;
  Index count_ = 0;
  std::shared_ptr<const Scattered> scattered_;
};

/// Dense rows of BF16, F32 or I32. E4M3 values are kept as BF16. Copies share the memory, which
/// is written once, by the op that makes it.
struct Tensor {
  Places places;
  Index width = 0;
  DType type = DType::bf16;
  Memory memory;
  /// Marks a selection known to list every region up to the query's own.
  bool lists_every_region = false;

  Index rows() const { return places.size(); }
  Index elements() const { return rows() * width; }
  Index row_bytes() const { return width * size_of(type); }

  // Each of these insists on its type.
  Bf16* bf16() const { return typed(DType::bf16).as<Bf16>(); }
  float* f32() const { return typed(DType::f32).as<float>(); }
  int* i32() const { return typed(DType::i32).as<int>(); }
  Floats floats() const {
    return type == DType::bf16 ? Floats{bf16(), true} : Floats{f32(), false};
  }

  const Memory& typed(DType expected) const;
};

Tensor allocate(const Stream& stream, Places places, Index width, DType type);

/// An InputError if `type` cannot hold a value exactly.
Tensor upload(const Stream& stream, const Rows& rows, DType type);
Rows download(const Stream& stream, const Tensor& tensor);

/// The rows at `wanted`, which must be some of the tensor's positions and not none.
Tensor select(const Stream& stream, const Tensor& tensor, const Positions& wanted);

}  // namespace step5::cuda
