#include "ref_cuda/bench/stopwatch.hpp"

#include "fixtures/synthetic.hpp"
#include "ref_cuda/kernels/kernels.hpp"
#include "ref_cuda/memory/event.hpp"

namespace step5::cuda {
namespace {

/// Many times any card's L2, and long enough to read for the host to queue a few dozen kernels.
constexpr Index sweep_bytes = Index{1} << 30;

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
  for (int i = 0; i < repeats; ++i) {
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
