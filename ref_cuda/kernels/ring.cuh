// Stages in shared memory that one thread has the copy engine fill, and that several warps read.
// Both sides number the stages' contents by turn: 0, 1, 2 and so on.
#pragma once

#include "ref_cuda/kernels/hopper.cuh"

namespace step5::cuda::kernels {

#ifdef STEP5_HOPPER

template <int Stages>
class RingBarriers {
 public:
  /// By one thread. Follow with a barrier for the block. `helpers` are threads that fill a stage
  /// beside the copy engine, and each arrive at filled().
  __device__ void init(int reading_warps, int helpers = 0) {
    for (int i = 0; i < Stages; ++i) {
      filled_[i].init(1 + helpers);
      freed_[i].init(reading_warps);
    }
    publish_barriers();
  }

  __device__ static unsigned stage(unsigned turn) { return turn % Stages; }

  __device__ Barrier& filled(unsigned turn) { return filled_[stage(turn)]; }

  __device__ void await_free(unsigned turn) {
    if (turn >= Stages) freed_[stage(turn)].wait((turn / Stages - 1) & 1);
  }

  /// Waits until the turn's stage is free, and gives the barrier that its copies must report to.
  __device__ Barrier& claim(unsigned turn, int bytes) {
    await_free(turn);
    filled_[stage(turn)].arrive_expecting(bytes);
    return filled_[stage(turn)];
  }

  // Every reading warp must await and release every turn.

  __device__ void await(unsigned turn) { filled_[stage(turn)].wait(turn / Stages & 1); }

  /// Stands for await() if true.
  __device__ bool has_arrived(unsigned turn) {
    return filled_[stage(turn)].has_ended(turn / Stages & 1);
  }

  __device__ void release(unsigned turn) {
    __syncwarp();
    if (lane_id() == 0) freed_[stage(turn)].arrive();
  }

  /// For readers whose every lane was counted in init(). racecheck cannot see that one lane's
  /// arrival covers the plain loads of the others.
  __device__ void release_lane(unsigned turn) { freed_[stage(turn)].arrive(); }

 private:
  Barrier filled_[Stages];
  Barrier freed_[Stages];
};

#else

template <int Stages>
class RingBarriers {};

#endif

}  // namespace step5::cuda::kernels
