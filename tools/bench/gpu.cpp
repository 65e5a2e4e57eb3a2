#include "tools/bench/gpu.hpp"

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "tools/bench/peer_program.hpp"
#include "tools/cli/bundled.hpp"

namespace step5::bench {
namespace {

/// Only the peers' side of each line. Empty if `python` has no PyTorch that sees a GPU.
std::map<std::string, Measurement> time_torch(const std::string& python) {
  constexpr int skipped = 77;
  const ScratchFolder scratch;
  const Path log = scratch.path() / "log";
  const Path results = scratch.path() / "torch.json";
  const int status =
      run_to_file({python, bundled_path("tools/peers/torch_kernels.py"), "--json", results}, log);
  if (status == skipped || status == not_started) return {};
  if (status != 0) throw EnvironmentError("timing PyTorch failed: {}", read_file(log));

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
