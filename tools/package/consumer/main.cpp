// Records a run and checks it; then has a kernel's output judged, as it is and spoiled.
#include <iostream>
#include <step5/check.hpp>
#include <step5/engine.hpp>
#include <step5/trace.hpp>
#include <step5/vectors.hpp>

int main() {
  const step5::Model model = step5::open_model("synth:mini:vocab_size=512");
  const std::vector<step5::Token> tokens{7, 11, 13};
  step5::Recorder recorder(model.config, tokens, {}, "run.safetensors");
  recorder.finish(step5::make_engine(step5::Backend::cpu, model)->feed(tokens, &recorder));
  const step5::Report report = step5::check(model, step5::Trace("run.safetensors", model.config));
  std::cout << step5::terminal_report(report, step5::Verdict::exact, false);

  namespace vectors = step5::vectors;
  const vectors::Case problem =
      vectors::make_case(vectors::case_ids({.patterns = {"swiglu"}, .size = "small"}).front());
  std::vector<float> output = vectors::backend_kernel("cpu")(problem).floats();
  const vectors::Result right = vectors::judge(problem, output);
  output.back() += 1000;
  const vectors::Result spoiled = vectors::judge(problem, output);
  std::cout << right << '\n' << spoiled << '\n';
  return report.verdict == step5::Verdict::exact && right.passes() && !spoiled.passes() ? 0 : 1;
}
