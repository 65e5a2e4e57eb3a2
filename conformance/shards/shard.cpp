#include "conformance/shards/shard.hpp"

#include <charconv>
#include <cstdlib>

#include "golden/hash.hpp"
#include "ref_cpu/base/error.hpp"

namespace step5 {
namespace {

Shard shard_from(std::string_view text, std::string_view origin) {
  const auto whole_number = [](std::string_view digits) {
    Index value = -1;
    return std::from_chars(digits.begin(), digits.end(), value).ptr == digits.end() ? value : -1;
  };
  const std::size_t slash = std::min(text.find('/'), text.size());
  const Shard shard{whole_number(text.substr(0, slash)),
                    whole_number(text.substr(std::min(slash + 1, text.size())))};
  if (shard.index >= 0 && shard.index < shard.count && shard.count <= max_shards) return shard;
  throw InputError("{} is \"{}\", expected I/N with 0 ≤ I < N ≤ {}", origin, printable(text),
                   max_shards);
}

}  // namespace

Shard parse_shard(const std::string& text) {
  if (text != "auto") return shard_from(text, "--shard");
  // A launcher may run inside Slurm, so its own variables come first. Slurm's step variables are
  // set by srun alone, and not in the batch script around it. PMIx has no standard one for the
  // size.
  for (const auto& [rank, size] : {std::pair("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
                                   {"PMI_RANK", "PMI_SIZE"},
                                   {"PMIX_RANK", "PMIX_SIZE"},
                                   {"PMIX_RANK", "PMI_SIZE"},
                                   {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}) {
    const char* index = std::getenv(rank);
    const char* count = std::getenv(size);
    if (index == nullptr || count == nullptr) continue;
    return shard_from(fmt::format("{}/{}", index, count), fmt::format("{}/{}", rank, size));
  }
  for (const auto& [rank, size] : {std::pair("PMIX_RANK", "PMIX_SIZE"),
                                   {"PMI_RANK", "PMI_SIZE"},
                                   {"PMI_ID", "N in --shard I/N"}}) {
    if (std::getenv(rank) == nullptr) continue;
    throw InputError("--shard auto found {} but not the number of ranks, expected it as {}", rank,
                     size);
  }
  return {};
}

std::vector<Demand> independent_spans(const Evidence& evidence, const Demand& targets) {
  const Graph& graph = evidence.graph();
  const Demand gaps = evidence.gaps_before(targets);
  std::vector<Demand> spans;
  NodeId passed = graph.start_of_layer(0);  // the embedding goes with the first layer
  for (const auto& [node, rows] : targets) {
    bool is_cut = spans.empty();
    for (; graph[passed].id.layer < graph[node].id.layer; ++passed)
      is_cut |= is_residual(graph[passed].id.tap) && !gaps.contains(passed);
    if (is_cut) spans.emplace_back();
    spans.back()[node] = rows;
  }
  return spans;
}

Demand share_of(const Evidence& evidence, const Demand& targets, Shard shard) {
  std::vector<Demand> spans = independent_spans(evidence, targets);
  Demand share;
  for (Index i = 0; i < std::ssize(spans); ++i) {
    if (i * shard.count / std::ssize(spans) == shard.index) share.merge(spans[i]);
  }
  return share;
}

std::string fingerprint(const Evidence& evidence, const Demand& targets) {
  Hasher hasher;
  hasher.add(evidence.trace().tokens());
  if (evidence.trace().image()) hasher.add(evidence.trace().image()->values);
  for (const auto& [node, rows] : targets) {
    hasher.add(
        std::vector{static_cast<std::int32_t>(node), static_cast<std::int32_t>(rows.size())});
    hasher.add(evidence.tap(node)->read(sample(rows, 3)).values());
  }
  return hasher.hex();
}

}  // namespace step5
