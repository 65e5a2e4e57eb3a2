#include "tools/bench/gpu.hpp"

#include "conformance/certify/protocol/process.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "tools/cli/bundled.hpp"

namespace step5::bench {
namespace {

/// Only the peers' side of each line. Empty if `python` has no PyTorch that sees a GPU.
std::map<std::string, Measurement> time_torch(const std::string& python) {
  constexpr int skipped = 77;
  const ScratchFolder scratch;
  const Path results = scratch.path() / "torch.json";
  const auto [exit, log] = certify::run_to_end(
      {python, bundled_path("tools/peers/torch_kernels.py"), "--json", results});
  if (exit.has_status(skipped) || exit.start_error != 0) return {};
  if (!exit.is_clean()) throw EnvironmentError("timing PyTorch failed: {}", log);

  const Json file = parse_json_object(read_file(results), "torch.json");
  std::map<std::string, Measurement> lines;
  for (const auto& [name, value] : file.items()) {
    const JsonField line(value, "torch.json", name);
    lines[name] = {.peer = line["peer"].string(), .peers = line["microseconds"].number()};
  }
  return lines;
}

}  // namespace

double floor_seconds(const cuda::Ceilings& ceilings, double bytes, double operations) {
  return std::fmax(bytes / ceilings.bytes, operations / ceilings.operations);
}

Gpu::Gpu(std::string python) : python_(std::move(python)), ceilings_(cuda::measure_ceilings()) {}

void Gpu::add_torch_peer(Measurement& line, const std::string& name) {
  if (!torch_) torch_ = time_torch(python_);
  line.peer = torch_->empty() ? "skipped: --python has no PyTorch for CUDA" : torch_->at(name).peer;
  line.peers = torch_->empty() ? NAN : torch_->at(name).peers;
}

}  // namespace step5::bench
