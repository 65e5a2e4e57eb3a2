// What the timings share: random operands, and a clock on the device.
#pragma once

#include <string_view>

#include "ref_cpu/formats/dtype.hpp"
#include "ref_cuda/memory/stream.hpp"

namespace step5::cuda {

/// The values of distribution(default_seed, name, 0, deviation), rounded to `type`.
Memory drawn(const Stream& stream, std::string_view name, DType type, Index count,
             double deviation = 1);

enum class Cache { warm, cold };

/// The median time of what `enqueue` puts on the stream. The device is kept busy while it is being
/// queued, so the host's speed does not count.
double device_seconds(const Stream& stream, const std::function<void()>& enqueue,
                      Cache cache = Cache::cold, int repeats = 9);

}  // namespace step5::cuda
