// Takes a sequence through the layers, with weights, caches and residuals where the plan puts them.
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/model/passes.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/engine/pass.hpp"
#include "ref_cuda/memory/plan.hpp"

namespace step5::cuda {
namespace {

/// The driver needs some for the kernels' code and stacks.
constexpr Index unplanned_bytes = 512 * mebibyte;

Index budget_of(const MemoryOptions& options) {
  const Index free = std::max(free_device_bytes() - unplanned_bytes, mebibyte);
  return options.device_bytes > 0 ? std::min(options.device_bytes, free) : free;
}

/// Neighbours that feed() may have cut apart are joined, for the plan may allow longer passes.
std::vector<Places> joined(const std::vector<Rows>& passes) {
  std::vector<Places> runs;
  Index previous_size = 0;
  for (const Rows& pass : passes) {
    if (previous_size == longest_pass && pass.size() == longest_pass) {
      runs.back() = Places(runs.back().first(), runs.back().size() + pass.size());
    } else {
      runs.emplace_back(pass.position(0), pass.size());
    }
    previous_size = pass.size();
  }
  return runs;
}

bool is_logits(const ModelNode& node) { return node.id.tap == Tap::logits; }

/// A prediction stage, in the parts that differ in their rows.
struct StagePrograms {
  StagePrograms(const ModelGraph& graph, Index layer)
      : body(slice_of(graph,
                      [=](const ModelNode& node) {
                        return node.id.layer == layer && stage_of(node.id.tap) != Stage::output;
                      })),
        final_norm(only(graph, {layer, Tap::final_norm})),
        logits(only(graph, {layer, Tap::logits})) {}

  static ModelGraph only(const ModelGraph& graph, TapId id) {
    return slice_of(graph, [=](const ModelNode& node) { return node.id == id; });
  }

  Program body;
  Program final_norm;
  Program logits;
};

/// A tile is one pass, so the tower keeps no histories.
ModelGraph first_program(const Model& model) {
  ModelGraph graph = slice_of(graph_of(model, 0), std::not_fn(is_logits));
  for (ModelNode& node : graph) {
    if (model.config.is_tower()) std::ranges::fill(node.reaches, std::nullopt);
  }
  return graph;
}

class DeviceEngine : public Engine {
 public:
  DeviceEngine(const Model& model, bool emulated, const MemoryOptions& options)
      : Engine(model),
        layers_(std::ssize(model.layers)),
        options_(options),
        budget_(budget_of(options)),
        ops_(emulated, budget_),
        caches_(ops_.stream(), model.config),
        all_layers_(first_program(model)),
        logits_(slice_of(graph_of(model, 0), is_logits)),
        answer_(stream().allocate_on_host(std::max<Index>(model.config.vocabulary, 1) *
                                          size_of(DType::bf16))) {
    for (Index stage = 0; stage < std::ssize(model.stages); ++stage)
      stages_.emplace_back(graph_of(model, 0), first_stage_layer + stage);
  }

  MemoryUse memory_use() const {
    return {plan_.weights, stream().pool().peak_bytes(), caches_.peak_host_bytes(), ops_.traffic()};
  }

  Index misses_on_host() const { return ops_.misses_on_host(); }

 private:
  struct Saved {
    Caches::Histories histories;
    Index last_run;
  };

  const Stream& stream() const { return ops_.stream(); }

  std::vector<float> advance(const std::vector<Rows>& passes, TapSink& sink) override {
    const Index end = passes.back().positions().back() + 1;
    const bool whole = whole_run() != nullptr;
    if (position() == 0 || end > plan_.tokens) {
      adopt(plan_memory(model(), options_, budget_, end, whole));
    }
    caches_.follow(plan_);
    ops_.watch().reset();

    const PassContext context{model(), ops_, caches_, sink, images()};
    std::vector<Tensor> values = post(passes);
    if (values.size() == 1 && plan_.weights != Residence::one_layer) {
      return answer(logits_of(run_pass(all_layers_, context, values[0]), end - 1, context));
    }
    const Index first = whole && whole_run()->layer > 0 ? whole_run()->layer : -1;
    const bool crowded =
        (end - position()) * model().config.hidden * size_of(DType::f32) > plan_.waiting_bytes;
    for (Index layer = first; layer < layers_; ++layer) {
      const Program program = begin(layer < 0 ? Stage::input : Stage::layers, layer);
      for (Tensor& value : values) {
        const Tensor result = run_pass(program, context, input_for(layer, value));
        value = crowded ? park(result) : result;
      }
    }
    const Program final_norm = begin(Stage::output);
    Tensor logits;
    for (const Tensor& value : values) {
      logits =
          logits_of(run_pass(final_norm, context, input_for(layers_, value)), end - 1, context);
    }
    return answer(logits);
  }

  void advance_stage(Index stage, const Rows& tokens, const Rows& previous,
                     TapSink& sink) override {
    const PassContext context{model(), ops_, caches_, sink, images()};
    const StagePrograms& programs = stages_[stage];
    if (plan_.weights == Residence::one_layer) ops_.unload();
    for (const Positions& some : in_blocks(tokens.positions(), plan_.pass_rows)) {
      Rows ids(some, 1);
      for (Index row = 0; row < ids.size(); ++row) ids[row][0] = tokens.at(some[row])[0];
      const std::array inputs{
          upload(stream(), ids, DType::i32),
          upload(stream(), previous.select(shifted(some, -stage - 1)), DType::f32)};
      const Tensor x =
          run_pass(programs.final_norm, context, run_pass(programs.body, context, inputs));
      const Positions rows = sink.wanted_among(programs.logits.graph[0].id, x.places.on_host());
      if (!rows.empty()) run_pass(programs.logits, context, select(stream(), x, rows));
    }
  }

  void run_tower(const Rows& patches, TapSink& sink) override {
    ops_.watch().reset();
    run_pass(all_layers_, {model(), ops_, caches_, sink, images()},
             upload(stream(), patches, DType::f32));
  }

  void clear_caches() override {
    caches_.clear();
    last_run_ = 0;
  }
  void cut_caches(Index position) override {
    if (position < last_run_) {
      throw EnvironmentError(
          "cuda: the memory budget cut the last pass, so tokens before {} cannot be rolled back",
          last_run_);
    }
    caches_.cut(position);
  }
  std::any copy_caches() const override { return Saved{caches_.copy(), last_run_}; }
  void set_caches(const std::any& copy) override {
    const auto& saved = std::any_cast<const Saved&>(copy);
    caches_.set(saved.histories);
    last_run_ = saved.last_run;
  }

  /// Weights stay loaded, unless the plan moves them.
  void adopt(MemoryPlan plan) {
    const std::optional<MemoryPlan> old = plan_.tokens > 0 ? std::optional(plan_) : std::nullopt;
    plan_ = {};  // until it is in force
    if (!old || old->weights != plan.weights) {
      ops_.unload();
      if (plan.weights == Residence::dense) {
        ops_.stream_experts(stacks_of(model(), 0, layers_), slot_limits(plan), options_.transfer);
      }
    } else if (plan.weights == Residence::dense) {
      // Caches that are bound for the host still hold their place.
      if (position() > 0) plan.slot_bytes = std::min(plan.slot_bytes, old->slot_bytes);
      if (plan.slot_bytes != old->slot_bytes) ops_.resize_expert_cache(slot_limits(plan));
    }
    plan_ = plan;
  }

  CacheLimits slot_limits(const MemoryPlan& plan) const {
    Index slots = options_.expert_slots > 0 ? options_.expert_slots : INT64_MAX;
    if (plan.weights == Residence::one_layer) {
      slots = std::min(slots, 3 * model().config.slots * fed_tokens_);
    }
    return {plan.slot_bytes, slots};
  }

  Program begin(Stage stage, Index layer = 0) {
    if (whole_run() != nullptr) caches_.clear();
    if (plan_.weights == Residence::one_layer) {
      ops_.unload();
      model().source->release_pages();
      // Pinning would read the experts that no token uses.
      if (stage == Stage::layers) {
        ops_.stream_experts(stacks_of(model(), layer, layer + 1), slot_limits(plan_),
                            Transfer::staged);
      }
    }
    return Program(slice_of(all_layers_.graph, [&](const ModelNode& node) {
      return node.stage == stage && (stage != Stage::layers || node.id.layer == layer);
    }));
  }

  /// The tokens of each of the plan's passes, in host memory where the embedding reads them.
  std::vector<Tensor> post(const std::vector<Rows>& passes) {
    const Index count = passes.back().positions().back() + 1 - position();
    stream().wait();  // an earlier pass may have ended in an error
    if (count > token_capacity_) {
      tokens_ = stream().allocate_on_host(count * size_of(DType::i32));
      token_capacity_ = count;
    }
    const auto tokens_from = [&](Index first) {
      return tokens_.from((first - position()) * size_of(DType::i32));
    };
    for (const Rows& pass : passes) {
      int* ids = tokens_from(pass.position(0)).as<int>();
      for (Index row = 0; row < pass.size(); ++row) ids[row] = static_cast<int>(pass[row][0]);
    }
    std::vector<Tensor> columns;
    for (const Places& run : joined(passes)) {
      for (Index first = run.first(); first <= run.last(); first += plan_.pass_rows) {
        const Places places(first, std::min(plan_.pass_rows, run.last() + 1 - first));
        columns.push_back({places, 1, DType::i32, tokens_from(first)});
      }
    }
    parking_ = {};
    fed_tokens_ = count;
    last_run_ = columns.back().places.first();
    return columns;
  }

  Tensor input_for(Index layer, const Tensor& waiting) const {
    if (whole_run() != nullptr && layer > 0 && layer == whole_run()->layer) {
      const Rows rows = whole_run()->residual(waiting.places.on_host());
      Tensor residual = upload(stream(), rows, DType::f32);
      require_shape(residual, waiting.rows(), model().config.hidden);
      return residual;
    }
    if (layer < 0 || parking_.as() == nullptr) return waiting;
    Tensor fetched = allocate(stream(), waiting.places, waiting.width, waiting.type);
    stream().copy(fetched.memory, waiting.memory, waiting.rows() * waiting.row_bytes());
    return fetched;
  }

  /// Moves a residual to the host until the next layer.
  Tensor park(const Tensor& residual) {
    const Index row_bytes = residual.width * size_of(DType::f32);
    if (parking_.as() == nullptr) parking_ = stream().allocate_on_host(fed_tokens_ * row_bytes);
    Tensor parked = residual;
    parked.memory = parking_.from((residual.places.first() - position()) * row_bytes);
    stream().copy(parked.memory, residual.memory, residual.rows() * residual.row_bytes());
    return parked;
  }

  /// Computes the logits that the sink wants, and returns those at `last` if it is in this pass.
  Tensor logits_of(const Tensor& x, Index last, const PassContext& context) const {
    const TapId tap = logits_.graph.back().id;
    Positions rows;
    if (context.sink.may_want(tap)) rows = context.sink.wanted_among(tap, x.places.on_host());
    const bool has_last = x.places.last() == last;
    if (has_last && (rows.empty() || rows.back() != last)) rows.push_back(last);
    if (rows.empty()) return {};
    const Tensor logits = run_pass(logits_, context, select(stream(), x, rows));
    return has_last ? select(stream(), logits, {last}) : Tensor{};
  }

  std::vector<float> answer(const Tensor& logits) {
    stream().copy(answer_, logits.memory, logits.row_bytes());
    std::vector<float> values(logits.width);  // while the device works
    ops_.watch().raise(model().name);
    decode_floats(DType::bf16, answer_.as(), values);
    parking_ = {};
    return values;
  }

  Index layers_;
  MemoryOptions options_;
  Index budget_;
  DeviceOps ops_;
  Caches caches_;
  Program all_layers_;
  Program logits_;
  std::vector<StagePrograms> stages_;
  MemoryPlan plan_;
  Index fed_tokens_ = 0;  // in the present call
  Index last_run_ = 0;    // where the last of the plan's passes began

  // In pinned host memory.
  Memory answer_;
  Memory tokens_;
  Index token_capacity_ = 0;
  Memory parking_;
};

}  // namespace

std::unique_ptr<Engine> make_engine(const Model& model, Dot16 mode) {
  return make_engine(model, mode, {});
}

std::unique_ptr<Engine> make_engine(const Model& model, Dot16 mode, const MemoryOptions& options) {
  return std::make_unique<DeviceEngine>(model, needs_emulation(mode), options);
}

std::optional<MemoryUse> memory_use(const Engine& engine) {
  const auto* device = dynamic_cast<const DeviceEngine*>(&engine);
  return device != nullptr ? std::optional(device->memory_use()) : std::nullopt;
}

Index misses_on_host(const Engine& engine) {
  const auto* device = dynamic_cast<const DeviceEngine*>(&engine);
  return device != nullptr ? device->misses_on_host() : 0;
}

}  // namespace step5::cuda
