#include "tools/bench/gpu.hpp"

#include "conformance/certify/protocol/process.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/json.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "tools/cli/bundled.hpp"

namespace step5::bench {
namespace {

/// Only the peers' side of each line. The entry "" is for the lines that the script did not give.
std::map<std::string, Measurement> time_peers(const std::string& python,
                                              const std::string& script) {
  constexpr int skipped = 77;
  const ScratchFolder scratch;
  const Path results = scratch.path() / "peers.json";
  const auto [exit, log] =
      certify::run_to_end({python, bundled_path("tools/peers/" + script), "--json", results});
  const auto skip = [](const std::string& reason) {
    return Measurement{.peer = "skipped: " + reason, .peers = NAN};
  };
  if (exit.start_error != 0) return {{"", skip("--python cannot be run")}};
  if (!exit.is_clean()) {
    return {{"", skip((exit.has_status(skipped) ? "" : script + " failed: ") + last_line_of(log))}};
  }

  const Json file = parse_json_object(read_file(results), script);
  std::map<std::string, Measurement> lines{{"", skip(script + " has no such line")}};
  for (const auto& [name, value] : file.items()) {
    const JsonField line(value, script, name);
    lines[name] = line.has("skipped") ? skip(printable(line["skipped"].string()))
                                      : Measurement{.peer = line["peer"].string(),
                                                    .peers = line["microseconds"].number()};
  }
  return lines;
}

}  // namespace

double floor_seconds(const cuda::Ceilings& ceilings, double bytes, double operations) {
  return std::fmax(bytes / ceilings.bytes, operations / ceilings.operations);
}

Gpu::Gpu(std::string python) : python_(std::move(python)), ceilings_(cuda::measure_ceilings()) {}

void Gpu::add_peer(Measurement& line, const std::string& name, const std::string& script) {
  if (!peers_.contains(script)) peers_[script] = time_peers(python_, script);
  const std::map<std::string, Measurement>& lines = peers_.at(script);
  const Measurement& theirs = lines.at(lines.contains(name) ? name : "");
  line.peer = theirs.peer;
  line.peers = theirs.peers;
}

}  // namespace step5::bench
