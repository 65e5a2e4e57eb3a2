// Written against release 0.1, with the names that it had. Do not bring it up to date.
#include <iostream>

#include "all_headers.hpp"

using namespace step5;
using namespace step5::oracle;

namespace {

struct Counter {
  int ops = 0;

  template <class... Inputs>
  int operator()(Tap /*tap*/, const Op& /*op*/, Inputs... /*inputs*/) {
    return ++ops;
  }
  static int history(Tap /*tap*/, int value, Reach /*reach*/) { return value; }
};

static_assert(static_cast<int>(Tap::logits) == 41);
template <class Known>
struct Handles {
  std::size_t operator()(const Known& /*op*/) const { return sizeof(Known); }
};

/// The release's ops keep their indices, and a visitor with an overload for each of them is enough.
template <class Variant, class... Known>
struct Visitor : Handles<Known>... {
  using Handles<Known>::operator()...;

  static bool works() {
    std::size_t index = 0;
    return ((Variant(Known{}).index() == index++ &&
             std::visit(Visitor(), Variant(Known{})) == sizeof(Known)) &&
            ...);
  }
};
using OracleVisitor = Visitor<AnyOp, Lookup, Norm, Product, Experts, Summary, Scores, Regions,
                              Attention, Gate, Addition, Glu, Routing, Shares, Mix>;
using ModelVisitor =
    Visitor<Op, Embed, RmsNorm, FinalNorm, Linear, ScaledLinear, NormRope, LayerNormRope, Summarize,
            RegionScores, SelectRegions, SlidingAttention, SparseAttention, HeadGate, Add, SwiGlu,
            RouterLogits, TopExperts, RouterWeights, ExpertLinear, RoutedSum>;
static_assert(std::is_constructible_v<Op, Linear> && std::is_default_constructible_v<dumps::Plan>);

void print(const char* label, const Report& report) {
  std::cout << label << ": " << name_of(report.verdict);
  if (const Finding* first = report.first()) {
    std::cout << " at " << first->tap;
    if (!first->causes.empty()) std::cout << ", " << first->causes.front()->id;
  }
  std::cout << '\n';
}

}  // namespace

int main() {
  if (!OracleVisitor::works() || !ModelVisitor::works()) return 1;
  const Model model = open_model("synth:mini:vocab_size=512");
  const std::vector<Token> tokens = random_tokens(model.config, 1, 9);
  Recorder recorder(model.config, tokens, {}, "own.safetensors");
  recorder.finish(make_engine(Backend::cpu, model)->feed(tokens, &recorder));
  const CheckOptions options{.layers = Positions{0}, .fail_fast = true, .coverage = false};
  print("own trace", check(model, Trace("own.safetensors", model.config), options));

  const Graph graph(model, std::ssize(tokens));
  const auto trace_with = [&](const port::Defects& defects, const Path& path) {
    port::write_trace(graph, tokens, port::run(graph, tokens, port::random_style(1), defects),
                      port::any_tap, path);
    return Trace(path, model.config);
  };
  const Variant ungated{{Tap::attn_gated}, fault_edits::set(&Gate::enabled, false)};
  const Trace seeded = trace_with({&ungated}, "seeded.safetensors");
  print("seeded", check(model, seeded, options));

  const Evidence evidence(graph, seeded);
  const NodeId node = graph.find({0, Tap::attn_gated});
  Replay replay(evidence, {{node, evidence.known(node)}});
  replay.advance_to(node);
  CauseFinder finder(replay);
  finder.recall(CheckProgress().causes);
  const CauseFinder::Explanation found =
      finder.explain(node, judge(replay, node, evidence.known(node), {}), Tolerance::conformant);
  if (!looks_back(graph[node].recipe, 0))
    std::cout << "found by hand: " << found.causes.at(0)->id << '\n';

  const port::Meddler spoil = [](std::vector<Rows> inputs, const port::Compute& compute) {
    Rows rows = compute(inputs);
    rows[2][5] += 64;
    return rows;
  };
  print("overridden",
        check(model, trace_with({.local = {{{0, Tap::attn_norm}, spoil}}}, "spoilt.safetensors"),
              options));

  Counter counter;
  std::cout << "own executor: " << run_layer(counter, model, 3, 0) << " ops\n";
  const Upset upset = Contest({Uncertain(1), Uncertain(2)}, 1).worst_upset({0});
  std::cout << "inversion: " << upset.kept << " kept, " << upset.dropped << " dropped\n";
  const std::vector<Leeway> leeway =
      leeway_of(graph, parse_profile(R"({"accept": ["rope-table-fp32"]})", "profile"));
  std::cout << "permitted: " << leeway.size() << '\n';
  const vectors::Case problem =
      vectors::make_case(vectors::case_ids({{"swiglu"}, "small"}).front());
  std::cout << "kernel: " << name_of(judge(problem, vectors::expected_output(problem)).verdict)
            << '\n';
}
