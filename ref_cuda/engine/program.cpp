#include "ref_cuda/engine/program.hpp"

#include "ref_cpu/model/layer.hpp"

namespace step5::cuda {
namespace {

/// An executor whose values are the numbers of steps.
class Scribe {
 public:
  Index layer = 0;

  template <class... Inputs>
  int operator()(Tap tap, const Op& op, Inputs... inputs) {
    return add({.tap = {layer, tap}, .op = op, .inputs = {inputs...}});
  }

  int history(Tap tap, int latest, Reach reach) {
    return add({.tap = {layer, tap}, .reach = reach, .inputs = {latest}});
  }

  Program finish() {
    int last_reader = 0;  // of the steps so far
    for (int i = 0; i < std::ssize(steps_); ++i) {
      steps_[i].supersedes_earlier = last_reader <= i;
      if (!steps_[i].readers.empty()) last_reader = std::max(last_reader, steps_[i].readers.back());
    }
    return std::move(steps_);
  }

 private:
  int add(Step step) {
    const int number = static_cast<int>(steps_.size());
    for (const int input : step.inputs) steps_[input].readers.push_back(number);
    steps_.push_back(std::move(step));
    return number;
  }

  Program steps_ = Program(1);
};

}  // namespace

Program compile(const Model& model, Index first, Index end) {
  Scribe run;
  int r = 0;
  for (run.layer = first; run.layer < end; ++run.layer) {
    if (run.layer < 0) {
      r = run_embed(run, model, r);
    } else if (run.layer < std::ssize(model.layers)) {
      r = run_layer(run, model, run.layer, r);
    } else {
      r = run_final_norm(run, model, r);
    }
  }
  return run.finish();
}

Program compile_logits(const Model& model) {
  Scribe run;
  run.layer = std::ssize(model.layers);
  run_logits(run, model, 0);
  return run.finish();
}

}  // namespace step5::cuda
