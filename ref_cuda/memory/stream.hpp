// A stream of work on the device, and memory whose life is ordered with that work.
#pragma once

#include <memory>
#include <span>

#include "ref_cuda/memory/pool.hpp"

namespace step5::cuda {

/// Device memory. The last owner gives it back once the work queued so far is done, so it may be
/// dropped right after a launch. It must not outlive its Stream.
class Memory {
 public:
  Memory() = default;
  explicit Memory(std::shared_ptr<std::byte> bytes) : bytes_(std::move(bytes)) {}

  template <class Element = std::byte>
  Element* as() const {
    return reinterpret_cast<Element*>(bytes_.get());
  }

  const std::shared_ptr<std::byte>& owner() const { return bytes_; }

  /// The same memory from `offset` bytes on.
  Memory from(Index offset) const { return Memory({bytes_, bytes_.get() + offset}); }

 private:
  std::shared_ptr<std::byte> bytes_;
};

/// Rows that the tensor cores can read, and the memory under them.
struct PaddedRows {
  Memory memory;
  Index pitch = 0;

  operator Operand() const { return {memory.as(), pitch}; }
};

struct DestroyStream {
  /// Waits for its work first.
  void operator()(cudaStream_t stream) const;
};
using OwnedStream = std::unique_ptr<CUstream_st, DestroyStream>;
OwnedStream new_stream();

class Stream {
 public:
  explicit Stream(bool emulated, Index budget = INT64_MAX);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  const Queue& queue() const { return queue_; }
  const Pool& pool() const { return pool_; }

  /// Uninitialised. An EnvironmentError when the device has too little.
  Memory allocate(Index bytes) const;
  /// Pinned memory, which kernels can reach too. Slow to get and to give back.
  Memory allocate_on_host(Index bytes) const;

  template <class Element>
  Memory upload(std::span<const Element> values) const {
    Memory memory = allocate(values.size_bytes());
    write(memory, std::as_bytes(values));
    return memory;
  }

  /// `bytes` may be freed as soon as this returns.
  void write(const Memory& to, std::span<const std::byte> bytes) const;
  /// Waits for all work so far.
  void read(const Memory& from, std::span<std::byte> bytes) const;
  void wait() const;
  void copy(const Memory& to, const Memory& from, Index bytes) const;
  void fill(const Memory& to, std::uint8_t byte, Index bytes) const;

  /// The rows themselves if they are whole chunks, as all of the release's are. Otherwise a copy.
  PaddedRows padded(const Memory& dense, Index rows, Index row_bytes) const;

 private:
  OwnedStream stream_;
  mutable Pool pool_;
  Queue queue_;
};

}  // namespace step5::cuda
