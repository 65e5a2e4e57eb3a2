#include "conformance/suites/vendor.hpp"

#include <fmt/format.h>

#include "conformance/check.hpp"
#include "fixtures/fixtures.hpp"
#include "golden/regions.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/dot16.hpp"
#include "ref_cpu/vector/product.hpp"
#include "ref_cuda/cuda.hpp"

namespace step5 {
namespace {

/// The indexer that dsa.safetensors was recorded with.
constexpr IndexerConfig dsa{.heads = {16, 4, 256}, .region = 8, .topk = 512};
constexpr Index dsa_tokens = 1 << 20;
constexpr Index dsa_piece = 1 << 12;

/// An InputError unless the tensor has this many elements.
const StoredTensor& sized(const SafetensorsFile& file, const std::string& name, Index elements) {
  const StoredTensor& tensor = file.at(name);
  if (tensor.spec.elements() == elements) return tensor;
  throw InputError("{}: tensor {} is {}, expected {} elements", file.path().string(), name,
                   tensor.spec.describe(), elements);
}

Rows as_rows(Positions positions, std::span<const float> values) {
  const Index width = std::ssize(values) / std::ssize(positions);
  Rows rows(std::move(positions), width);
  std::ranges::copy(values, rows.values().begin());
  return rows;
}

std::vector<float> draw_dsa(std::string_view name, double deviation, Index width, Index first,
                            Index rows) {
  return draw_matrix(distribution(default_seed, name, 0, deviation), DType::bf16, width, first,
                     rows)
      .floats();
}

Rows summarize_history(const Evaluator& evaluate, bool spreads_itself) {
  std::vector<Rows> pieces(dsa_tokens / dsa_piece);
  const auto summarize = [&](Index piece) {
    const Positions positions = position_range(piece * dsa_piece, (piece + 1) * dsa_piece);
    const auto history = [&](std::string_view name) {
      return as_rows(positions, draw_dsa(name, 1, dsa.heads.dim, positions.front(), dsa_piece));
    };
    const Rows keys = history("dsa.index_k");
    const Rows z = history("dsa.index_z");
    pieces[piece] = evaluate(Summarize{dsa.region}, {&keys, &z});
  };
  if (spreads_itself) {
    for (Index piece = 0; piece < std::ssize(pieces); ++piece) summarize(piece);
  } else {
    parallel_for(std::ssize(pieces), summarize);
  }
  Rows summaries;
  for (const Rows& piece : pieces) summaries.append(piece);
  return summaries;
}

/// How many of one row's lists equal the recorded, packed ones.
Index matching_lists(const Rows& regions, std::span<const Index> recorded) {
  const Index places = dsa.topk + 1;
  const auto packed = [&](float id) {
    return pack_region(static_cast<Index>(id), regions.position(0), dsa.region);
  };
  Index matches = 0;
  for (Index list = 0; list < regions.width() / places; ++list) {
    matches += std::ranges::equal(part(regions[0], list, places), part(recorded, list, places), {},
                                  packed);
  }
  return matches;
}

}  // namespace

Outcome check_dot16(const Path& folder, Backend backend) {
  const SafetensorsFile file(folder / "dot16.safetensors");
  const std::vector<float> expected = file.at("result").floats();
  const Index cases = std::ssize(expected);
  const std::vector<float> acc = sized(file, "acc", cases).floats();
  const std::vector<float> a = sized(file, "a", cases * dot16_width).floats();
  const std::vector<float> b = sized(file, "b", cases * dot16_width).floats();

  std::vector<bool> equal(cases, true);
  const auto compare = [&](const auto& result_of) {
    for (Index i = 0; i < cases; ++i)
      equal[i] = equal[i] && bits_of(result_of(i)) == bits_of(expected[i]);
  };
  std::string paths;
  if (backend == Backend::scalar) {
    compare([&](Index i) { return dot16(acc[i], &a[i * dot16_width], &b[i * dot16_width]); });
  } else if (backend == Backend::cpu) {
    for (const cpu::PanelKernel* kernel : cpu::available_kernels()) {
      compare([&](Index i) {
        return cpu::dot16_on(*kernel, acc[i], part(std::span(a), i, dot16_width),
                             part(std::span(b), i, dot16_width));
      });
      paths += fmt::format("{} {}", paths.empty() ? " on" : ",", kernel->name);
    }
  } else {
    const std::vector<float> found = cuda::dot16_steps(dot16_of(backend), acc, a, b);
    compare([&](Index i) { return found[i]; });
  }
  const Index matches = std::ranges::count(equal, true);
  return {"vendor dot16", std::string(name_of(backend)),
          Outcome::passed_if(cases > 0 && matches == cases),
          fmt::format("{} of {} equal{}", matches, cases, paths)};
}

Outcome check_indexer(const Path& folder, Backend backend) {
  const SafetensorsFile file(folder / "dsa.safetensors");
  const Evaluator evaluate = make_evaluator(backend);
  const Heads& heads = dsa.heads;
  const Index places = dsa.topk + 1;

  const std::vector<Index> positions = read_integers(file, file.at("positions"));
  const Index queries = std::ssize(positions);
  const std::vector<Index> golden =
      sized(file, "regions", queries * heads.groups * places).integers();
  const Rows q =
      as_rows(positions, draw_dsa("dsa.index_q", 1, heads.count * heads.dim, 0, queries));
  const Rows weights =
      as_rows(positions, draw_dsa("dsa.index_weights", 0.5, heads.count, 0, queries));
  const Rows summaries = summarize_history(evaluate, backend != Backend::scalar);
  const Rows scores = evaluate(RegionScores{dsa}, {&q, &weights, &summaries});
  Index selections = 0;
  for (Index row = 0; row < queries; ++row) {
    const Rows one = scores.select({positions[row]});
    selections += matching_lists(evaluate(SelectRegions{dsa}, {&one}),
                                 part(std::span(golden), row, heads.groups * places));
  }

  IndexerConfig one_group = dsa;
  one_group.heads.groups = 1;
  const std::vector<Index> hard_positions = read_integers(file, file.at("select.positions"));
  const Index hard_rows = std::ssize(hard_positions);
  const std::vector<float> hard_scores = file.at("select.scores").floats();
  const std::vector<Index> hard_golden =
      sized(file, "select.regions", hard_rows * places).integers();
  Index hard_matches = 0;
  for (Index row = 0; row < hard_rows; ++row) {
    const Rows one = as_rows({hard_positions[row]}, part(std::span(hard_scores), row,
                                                         std::ssize(hard_scores) / hard_rows));
    hard_matches += matching_lists(evaluate(SelectRegions{one_group}, {&one}),
                                   part(std::span(hard_golden), row, places));
  }

  return {"vendor indexer", std::string(name_of(backend)),
          Outcome::passed_if(selections == queries * heads.groups && hard_matches == hard_rows),
          fmt::format("{} of {} selections, {} of {} selector rows", selections,
                      queries * heads.groups, hard_matches, hard_rows)};
}

Outcome check_recording(const Path& folder, const std::string& name, bool fills_gaps) {
  const Path path = folder / (name + ".safetensors");
  Metadata made_with = SafetensorsFile(path).metadata();
  const Model model =
      open_model(fmt::format("synth:{}:{}", made_with["fixture"], made_with["seed"]));
  const Report report =
      check(model, Trace(path, model.config), {.fills_gaps = fills_gaps, .coverage = false});
  const Finding* first = report.first();
  return {"vendor " + name, "replay", Outcome::passed_if(report.verdict <= Verdict::conformant),
          first == nullptr
              ? fmt::format("{}, {} taps{}", name_of(report.verdict), report.taps.size(),
                            fills_gaps ? "" : " at the rows that have their inputs")
              : fmt::format("{} at {}", name_of(report.verdict), first->tap)};
}

}  // namespace step5
