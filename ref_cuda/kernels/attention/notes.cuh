// What a sweep of the keys leaves in device memory for the sweep of the values.
#pragma once

#include "ref_cuda/kernels/attention/segment.cuh"

namespace step5::cuda::kernels {

/// A chunk for each lane. A query's notes are, for each segment, the As of its steps and then its
/// Factors, and at last the RunningTotals.
using Note = uint4[warp_size];
constexpr int segment_notes = segment_steps + 1;
constexpr int notes_ahead = 3;
static_assert(segment_notes % notes_ahead == 0);

template <class To, class From>
__device__ To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// Reads a warp's notes in order, a few ahead of their use. They are numbered within a segment.
class NoteReader {
 public:
  __device__ NoteReader(Note (&staged)[notes_ahead], const Note* first, int count)
      : staged_(staged[0] + lane_id()), next_(first[0] + lane_id()), left_(count) {
#pragma unroll
    for (int note = 0; note < notes_ahead; ++note) request(note);
  }

  __device__ ~NoteReader() { await_all_copies(); }

  template <class Content>
  __device__ Content take(int note) {
    await_copies<notes_ahead - 1>();
    const uint4 chunk = staged_[note % notes_ahead * warp_size];
    request(note + notes_ahead);
    if (note + 1 == segment_notes) {
      next_ += segment_notes * warp_size;
      left_ -= segment_notes;
    }
    return same_bits<Content>(chunk);
  }

 private:
  __device__ void request(int note) {
    copy_chunk_async(staged_ + note % notes_ahead * warp_size,
                     reinterpret_cast<const std::byte*>(next_ + note * warp_size), note < left_);
    commit_copies();
  }

  uint4* staged_;
  const uint4* next_;
  int left_;
};

}  // namespace step5::cuda::kernels
