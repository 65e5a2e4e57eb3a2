// The converter's lines of the benchmark.
#include "fixtures/fixtures.hpp"
#include "golden/converter/quantizer.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/nvfp4.hpp"
#include "tools/bench/bench.hpp"

namespace step5::bench {
namespace {

Measurement measure_conversion(const ExpertStack& stack) {
  const converter::Target target{{stack.values, stack.scales}, {}};
  std::vector<std::byte> first_codes;
  const auto convert = [&] {
    converter::Quantizer({[](const std::string& name) { return name; }, [](Index) {}})
        .quantize(target, [&](const std::string& name, std::span<const std::byte> bytes) {
          if (name != target.own.name() || !first_codes.empty()) return;
          first_codes.assign(bytes.begin(), bytes.end());
        });
  };
  convert();  // the source now keeps the experts in memory

  const std::vector<float> w = stack.dequantized(0).floats();
  const float g = nvfp4_global_scale(fabsf(std::ranges::max(w, {}, fabsf)));
  std::vector<std::byte> codes(w.size() / 2);
  std::vector<std::uint8_t> scales(w.size() / nvfp4_block);
  quantize_nvfp4(w, g, reinterpret_cast<std::uint8_t*>(codes.data()), scales.data());
  if (codes != first_codes) throw EnvironmentError("the converter's codes are not the quantiser's");

  const double millions = static_cast<double>(w.size()) / 1e6;
  return {fmt::format("convert {} experts, one core", stack.is_fp8() ? "FP8" : "BF16"),
          "M weights/s",
          millions * static_cast<double>(target.own.matrices()) / median_seconds(repeats, convert),
          "only widening them to FP32",
          millions / median_seconds(repeats, [&] { stack.dequantized(0); })};
}

}  // namespace

std::vector<Measurement> conversion() {
  const int threads = thread_count();
  set_thread_count(1);
  const Model model = fixture_model("lean");
  std::vector<Measurement> results;
  for (const Index layer : {1, 2})
    results.push_back(measure_conversion(model.layers[layer].experts.down));
  set_thread_count(threads);
  return results;
}

}  // namespace step5::bench
