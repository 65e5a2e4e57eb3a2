#include "ref_cuda/bench/stopwatch.hpp"

#include <random>

#include "fixtures/synthetic.hpp"
#include "ref_cuda/kernels/kernels.hpp"
#include "ref_cuda/memory/event.hpp"

namespace step5::cuda {
namespace {

/// Many times any card's L2, and long enough to read for the host to queue a few dozen kernels.
constexpr Index sweep_bytes = Index{1} << 30;
constexpr Index small_sweep_bytes = 1024;

}  // namespace

Memory drawn(const Stream& stream, std::string_view name, DType type, Index count,
             double deviation) {
  Memory memory = stream.allocate(count * size_of(type));
  kernels::draw(stream.queue(), distribution(default_seed, name, 0, deviation), type, type, count,
                memory.as());
  stream.wait();
  return memory;
}

double device_seconds(const Stream& stream, const std::function<void()>& enqueue, Cache cache,
                      int repeats) {
  const Memory swept = stream.allocate(sweep_bytes);
  stream.fill(swept, 0, sweep_bytes);
  const Event start(Event::Timed::yes);
  const Event end(Event::Timed::yes);
  enqueue();  // loads the kernels
  std::vector<double> seconds;
  std::minstd_rand coin;
  for (int i = 0; i < repeats; ++i) {
    // Every fourth launch takes a microsecond longer. In a fixed rhythm that would fall on half of
    // the samples or on none, and move the median by chance.
    if (coin() % 2 == 0) kernels::read_through(stream.queue(), swept.as(), small_sweep_bytes);
    kernels::read_through(stream.queue(), swept.as(), sweep_bytes);
    if (cache == Cache::warm) enqueue();
    start.record(stream.queue().stream);
    enqueue();
    end.record(stream.queue().stream);
    seconds.push_back(end.seconds_since(start));
  }
  std::ranges::sort(seconds);
  return seconds[repeats / 2];
}

}  // namespace step5::cuda
