#include "tools/cli/device_options.hpp"

#include <charconv>

#include "ref_cpu/base/error.hpp"
#include "tools/cli/output.hpp"

namespace step5 {

Index parse_device_bytes(const std::string& text) {
  constexpr std::pair<std::string_view, double> units[] = {
      {"MiB", 0x1p20}, {"M", 0x1p20}, {"MB", 1e6}, {"GiB", 0x1p30}, {"G", 0x1p30}, {"GB", 1e9}};
  double count = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  for (const auto& [unit, bytes] : units) {
    const bool in_range = count * bytes >= 1 && count * bytes < 0x1p60;
    if (error == std::errc() && rest == unit && in_range) return static_cast<Index>(count * bytes);
  }
  throw InputError("--vram is \"{}\", expected a size such as 23GiB or 512MiB", printable(text));
}

namespace {

cuda::Transfer parse_transfer(const std::string& name) {
  if (name.empty()) return cuda::Transfer::automatic;
  if (name == "pinned") return cuda::Transfer::pinned;
  if (name == "staged") return cuda::Transfer::staged;
  throw InputError("--transfer is \"{}\", expected pinned or staged", printable(name));
}

}  // namespace

void DeviceOptions::declare(Command& command) {
  command.add("--vram", vram_, "With cuda: the device memory to use, such as 23GiB (default: all)")
      .value("SIZE");
  command.add("--expert-slots", expert_slots_, 1, INT64_MAX,
              "With cuda: keep at most this many expert matrices of each format on the device");
  command.flag("--host-cache", host_cache_, "With cuda: keep keys and values on the host");
  command.add("--transfer", transfer_, "With cuda: stream experts from pinned shards, or staged")
      .value("HOW");
  command.flag("--memory-report", report_, "With cuda: print the memory used and the hit rate");
}

std::unique_ptr<Engine> DeviceOptions::make_engine(Backend backend, const Model& model) const {
  const cuda::MemoryOptions options{vram_.empty() ? 0 : parse_device_bytes(vram_),
                                    expert_slots_.value_or(0), host_cache_,
                                    parse_transfer(transfer_)};
  if (backend >= Backend::cuda) return cuda::make_engine(model, dot16_of(backend), options);
  if (!vram_.empty() || expert_slots_ || host_cache_ || !transfer_.empty() || report_) {
    throw InputError(
        "--vram, --expert-slots, --host-cache, --transfer and --memory-report need --backend cuda");
  }
  return step5::make_engine(backend, model);
}

void DeviceOptions::report(const Engine& engine) const {
  const std::optional<cuda::MemoryUse> use = cuda::memory_use(engine);
  if (!report_ || !use) return;
  constexpr const char* residences[] = {"all weights", "all but the experts",
                                        "one layer at a time"};
  write_error(
      fmt::format("device: {} MiB at most, holding {}; keys and values on the host: {} MiB\n",
                  use->peak_device_bytes >> 20, residences[static_cast<int>(use->weights)],
                  ceil_div(use->peak_host_cache_bytes, 1 << 20)));
  const auto& [slots, hits, misses, bytes, pinned] = use->experts;
  if (hits + misses == 0) return;
  write_error(fmt::format(
      "expert matrices: {} slots, {} hits and {} misses ({:.1f}% hit), {}\n", slots, hits, misses,
      100 * static_cast<double>(hits) / static_cast<double>(hits + misses),
      bytes == 0 ? "generated on the device"
                 : fmt::format("{} MB copied {}", ceil_div(bytes, 1'000'000),
                               pinned ? "from pinned shards" : "through the staging ring")));
  if (const Index on_host = cuda::misses_on_host(engine); on_host > 0)
    write_error(fmt::format("the host multiplied {} of the misses itself\n", on_host));
}

}  // namespace step5
