#include "golden/converter/convert.hpp"

#include <chrono>

#include "ref_cpu/base/error.hpp"
#include "tools/cli/process_setup.hpp"
#include "tools/cli/status_line.hpp"
#include "tools/commands/commands.hpp"

namespace step5::commands {
namespace {

/// The rate and the time left, a few times a second.
class ConversionMeter {
 public:
  void show(std::string_view stage, Index done, Index total) {
    const Clock::time_point now = Clock::now();
    if (stage != stage_) {
      stage_ = stage;
      start_ = now;
      done_at_start_ = done;
    }
    if (done == done_at_start_ || now - shown_ < std::chrono::milliseconds(200)) return;
    shown_ = now;
    const double rate = static_cast<double>(done - done_at_start_) /
                        std::chrono::duration<double>(now - start_).count();
    const auto left = static_cast<Index>(static_cast<double>(total - done) / rate);
    status_(fmt::format("{} {}%, {:.1f} of {:.1f} GB, {:.0f} MB/s, ETA {}:{:02}:{:02}", stage,
                        100 * done / total, static_cast<double>(done) / 1e9,
                        static_cast<double>(total) / 1e9, rate / 1e6, left / 3600, left / 60 % 60,
                        left % 60));
  }

 private:
  using Clock = std::chrono::steady_clock;

  StatusLine status_;
  std::string stage_;
  Index done_at_start_ = 0;
  Clock::time_point start_;
  Clock::time_point shown_;
};

struct ConvertArguments {
  std::string model;
  std::string out;
  std::string recipe = "experts";
  bool in_place = false;
};

converter::Conversion run_conversion(const ConvertArguments& arguments) {
  if (arguments.in_place != arguments.out.empty()) {
    throw InputError("expected either --out DIR or --in-place (see --help)");
  }
  ConversionMeter meter;
  converter::Options options{converter::recipe_named(arguments.recipe)};
  advise_on_interrupt("run the same command again to resume");
  // The warning waits for the first progress, so that a refusal stands alone.
  bool owes_warning = arguments.recipe == "all";
  options.progress = [&](std::string_view stage, Index done, Index total) {
    if (std::exchange(owes_warning, false)) {
      warn(
          fmt::format("vLLM, SGLang and TensorRT-LLM will not load the result, since its attention "
                      "is quantised{}",
                      arguments.in_place ? "; and --in-place keeps no copy of the original" : ""));
    }
    meter.show(stage, done, total);
  };
  return arguments.in_place ? converter::convert_in_place(arguments.model, options)
                            : converter::convert(arguments.model, arguments.out, options);
}

void print_conversion(const converter::Conversion& conversion, const std::string& folder) {
  for (const std::string& name : conversion.left_out) warn(name + " was not carried over");
  print_out("{:<48}{:<6}{:>10}{:>14}{:>15}\n", "tensor", "from", "rms error", "worst expert",
            "largest error");
  for (const converter::TensorReport& tensor : conversion.tensors) {
    print_out("{:<48}{:<6}{:>9.2f}%{:>13.2f}%{:>15.3g}\n", tensor.name, tensor.from,
              100 * tensor.relative_error, 100 * tensor.worst_relative_error, tensor.largest_error);
  }
  print_out("{}: {} tensors in NVFP4, {} MB in {} shards", folder, conversion.tensors.size(),
            ceil_div(conversion.bytes, 1'000'000), conversion.shards);
  if (conversion.shards_reused > 0)
    print_out(" ({} from an earlier run)", conversion.shards_reused);
  print_out(", all verified\n");
}

}  // namespace

Action convert(Command& command) {
  const auto arguments = std::make_shared<ConvertArguments>();
  command.describe("Convert an FP8 or BF16 checkpoint to NVFP4; run it again to resume",
                   "step5 convert --model synth:mini --out mini-nvfp4 --recipe all");
  command.add_model(arguments->model);
  command.add("--out", arguments->out, "A new or empty folder to write").value("DIR");
  command.flag("--in-place", arguments->in_place,
               "Replace the model's own shards, each once its successor is verified. The original "
               "weights cannot be recovered");
  command
      .add("--recipe", arguments->recipe,
           "experts (default): the routed experts that StepFun quantises; all: every routed "
           "expert, and the attention, dense and shared-expert matrices")
      .value("NAME");
  command.add_threads();

  return [arguments] {
    print_conversion(run_conversion(*arguments),
                     arguments->in_place ? arguments->model : arguments->out);
    return exit_passed;
  };
}

}  // namespace step5::commands
