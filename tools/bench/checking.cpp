// Checking a trace of layer outputs, beside recording it.
#include "conformance/backends.hpp"
#include "conformance/check.hpp"
#include "fixtures/fixtures.hpp"
#include "golden/recorder.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/scratch.hpp"
#include "tools/bench/bench.hpp"

namespace step5::bench {
namespace {

constexpr int check_repeats = 3;

/// Makes the last layer's update 1% too large.
class ScaledUpdate : public Recorder {
 public:
  ScaledUpdate(const Config& config, std::span<const Token> tokens, const Selection& selection,
               const Path& path)
      : Recorder(config, tokens, selection, path), last_(std::ssize(config.layers) - 1) {}

  void take(TapId tap, const Rows& rows) override {
    if (tap.layer == last_ - 1) input_.append(rows);
    if (tap.layer != last_) return Recorder::take(tap, rows);
    Rows scaled = rows;
    for (const Index position : rows.positions()) {
      std::ranges::transform(rows.at(position), input_.at(position), scaled.at(position).begin(),
                             [](float out, float in) { return in + 1.01F * (out - in); });
    }
    Recorder::take(tap, scaled);
  }

 private:
  Index last_;
  Rows input_;
};

/// Each run starts from a new model, as a command does: no weight is at hand.
std::vector<Measurement> time_checks(Backend backend, const std::string& fixture, Index count) {
  const ScratchFolder folder;
  const Config config = fixture_model(fixture).config;
  const std::vector<Token> tokens = random_tokens(config, default_seed, count);
  const Selection outputs{{"layers.*.out"}};
  const auto record = [&](Recorder&& recorder) {
    const Model model = fixture_model(fixture);
    recorder.finish(make_engine(backend, model)->run_whole(tokens, {&count, 1}, &recorder));
  };
  const Path correct = folder.path() / "correct.safetensors";
  const Path faulty = folder.path() / "faulty.safetensors";
  record(ScaledUpdate(config, tokens, outputs, faulty));
  const double recording =
      median_seconds(check_repeats, [&] { record(Recorder(config, tokens, outputs, correct)); });

  const auto time_check = [&](std::string_view outcome, const Path& trace, Verdict expected) {
    const std::string work =
        fmt::format("{} {}, {} tokens: a check that {}", name_of(backend), fixture, count, outcome);
    const double seconds = median_seconds(check_repeats, [&] {
      // The trace has the project's own bits, so it is judged as another engine's would be.
      const Report report = check(fixture_model(fixture), Trace(trace, config),
                                  {.tries_exact = false, .machine = make_machine(backend)});
      if (report.verdict == expected) return;
      throw EnvironmentError("{}: the verdict is {}", work, name_of(report.verdict));
    });
    return Measurement{work, "s", seconds, "record", recording};
  };
  return {time_check("passes", correct, Verdict::conformant),
          time_check("fails", faulty, Verdict::wrong)};
}

}  // namespace

std::vector<Measurement> checking_on_cpu() {
  std::vector<Measurement> lines = time_checks(Backend::cpu, "lean", 32);
  lines.front().least_speedup = 1.0 / 2;
  lines.back().least_speedup = 1.0 / 4;
  return lines;
}

std::vector<Measurement> checking_on_gpu() { return time_checks(Backend::cuda, "wide", 4400); }

}  // namespace step5::bench
