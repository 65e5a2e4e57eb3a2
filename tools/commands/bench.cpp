#include "tools/bench/bench.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <memory>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/file.hpp"
#include "ref_cuda/cuda.hpp"
#include "tools/bench/gpu.hpp"
#include "tools/bench/report.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

struct BenchArguments {
  std::string tokenizer = "synth:mini";
  std::string python = "python3";
  std::vector<std::string> only;
  std::string json;
};

/// Has one of the two functions, or both.
struct BenchSection {
  std::string name;
  std::function<std::vector<bench::Measurement>()> on_host;
  std::function<std::vector<bench::Measurement>(bench::Gpu&)> on_gpu;
};

std::vector<BenchSection> bench_sections(const BenchArguments& arguments) {
  return {
      {.name = "cpu", .on_host = bench::cpu_products},
      {.name = "conversion", .on_host = bench::conversion},
      {.name = "text",
       .on_host = [&] { return bench::text_layer(arguments.tokenizer, arguments.python); }},
      {.name = "check",
       .on_host = bench::checking_on_cpu,
       .on_gpu = [](bench::Gpu& /*gpu*/) { return bench::checking_on_gpu(); }},
      {.name = "many-rows", .on_gpu = bench::many_row_products},
      {.name = "few-rows", .on_gpu = bench::few_row_products},
      {.name = "attention", .on_gpu = bench::attention_kernels},
      {.name = "indexer", .on_gpu = bench::indexer_kernels},
      {.name = "model", .on_gpu = bench::cuda_model},
      {.name = "tower", .on_gpu = bench::vision_tower},
      {.name = "streaming",
       .on_gpu = [](bench::Gpu& /*gpu*/) { return bench::expert_streaming(); }},
  };
}

std::string names_of(const std::vector<BenchSection>& sections) {
  std::vector<std::string> names(sections.size());
  std::ranges::transform(sections, names.begin(), &BenchSection::name);
  return fmt::format("{}", fmt::join(names, ", "));
}

std::vector<BenchSection> chosen_sections(const BenchArguments& arguments) {
  std::vector<BenchSection> sections = bench_sections(arguments);
  for (const std::string& name : arguments.only) {
    if (std::ranges::count(sections, name, &BenchSection::name) > 0) continue;
    throw InputError("--only has \"{}\", expected some of {}", name, names_of(sections));
  }
  std::erase_if(sections, [&](const BenchSection& section) {
    return !arguments.only.empty() && std::ranges::count(arguments.only, section.name) == 0;
  });
  return sections;
}

ExitStatus run_bench(const BenchArguments& arguments) {
  const std::vector<BenchSection> sections = chosen_sections(arguments);
  ResultFile json(arguments.json, {arguments.tokenizer, arguments.python});
  const auto show = [&](const std::string& text) {
    if (!json.is_standard_output()) write_out(text);
  };

  show(bench::table_heading());
  std::vector<bench::SectionResult> results;
  std::optional<bench::Gpu> gpu;
  std::string obstacle;
  const StatusLine status;
  for (const BenchSection& section : sections) {
    status(section.name, std::ssize(results), std::ssize(sections));
    bench::SectionResult& result = results.emplace_back(bench::SectionResult{section.name});
    if (section.on_host) result.lines = section.on_host();
    if (section.on_gpu) result.skipped = obstacle = cuda::unavailable_reason();
    if (section.on_gpu && obstacle.empty()) {
      if (!gpu) gpu.emplace(arguments.python);
      std::ranges::copy(section.on_gpu(*gpu), std::back_inserter(result.lines));
    }
    show(bench::table_rows(results.back().lines));
  }

  std::optional<bench::Card> card;
  if (gpu) card = {cuda::describe_device().name, gpu->ceilings()};
  if (card) show(bench::card_text(*card));
  if (!obstacle.empty()) show(fmt::format("cuda: skipped, {}\n", obstacle));
  json.write(bench::results_json(results, card));
  return exit_passed;
}

}  // namespace

Action bench(Command& command) {
  command.describe("Measure the back ends' speed, each beside a peer",
                   "step5 bench --only indexer,model");
  const auto o = std::make_shared<BenchArguments>();
  command.add("--only", o->only, "Some of " + names_of(bench_sections(*o))).value("SECTION,...");
  command.add("--json", o->json, "Also write the results here; - for standard output")
      .value("FILE");
  command.add("--tokenizer", o->tokenizer, "A tokenizer.json (default: the synthetic one)")
      .value("FILE");
  command.add("--python", o->python, "A Python with the peers tokenizers and torch")
      .value("PROGRAM");
  return [o] { return run_bench(*o); };
}

}  // namespace step5::commands
