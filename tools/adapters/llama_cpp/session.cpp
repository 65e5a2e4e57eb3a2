#include "tools/adapters/llama_cpp/session.hpp"

#include <step5_trace.h>

#include <cstring>
#include <deque>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5::llama {
namespace {

using certify::Sequence;

/// llama.cpp's default. No longer batch is one graph.
constexpr Index batch_rows = 512;

/// llama.cpp calls a tensor NAME-LAYER. The dense MLP and the shared expert have the same names.
std::optional<TapId> tap_of(const Config& config, const std::string& tensor) {
  using enum Tap;
  static const std::map<std::string, std::pair<Tap, Tap>> dense_or_moe{
      {"ffn_gate", {mlp_gate, shared_gate}},
      {"ffn_up", {mlp_up, shared_up}},
      {"ffn_swiglu_limited", {mlp_act, shared_act}},
      {"ffn_out", {mlp_out, ffn_out}}};
  static const std::map<std::string, Tap> inner{{"attn_norm", attn_norm},
                                                {"Qcur", q_proj},
                                                {"Kcur", k_proj},
                                                {"Vcur", v_proj},
                                                {"attn_gate", g_proj},
                                                {"Qcur_pos", q_rope},
                                                {"Kcur_pos", k_rope},
                                                {"attn_out", attn_heads},
                                                {"attn_gated", attn_gated},
                                                {"attn_proj", attn_out},
                                                {"ffn_inp", attn_residual},
                                                {"ffn_norm", ffn_norm},
                                                {"ffn_moe_logits", router_logits},
                                                {"ffn_moe_topk", router_ids},
                                                {"ffn_moe_weights_scaled", router_weights},
                                                {"ffn_moe_gate", expert_gate},
                                                {"ffn_moe_up", expert_up},
                                                {"ffn_moe_swiglu_limited", expert_act},
                                                {"ffn_moe_down", expert_out},
                                                {"ffn_moe_out", routed_out},
                                                {"ffn_shared_out", shared_out},
                                                {"l_out", out}};
  if (tensor == "result_norm") return parse_tap("final_norm");
  if (tensor == "result_output") return parse_tap("logits");
  const std::size_t dash = tensor.rfind('-');
  if (dash == tensor.npos || tensor.find_first_not_of("0123456789", dash + 1) != tensor.npos)
    return {};
  const std::string name = tensor.substr(0, dash);
  const Index layer = std::stol(tensor.substr(dash + 1));
  // A layer renames its input, which the one before it has called l_out.
  if (name == "attn_norm_in") return layer == 0 ? parse_tap("embed") : TapId{layer - 1, out};
  if (inner.contains(name)) return TapId{layer, inner.at(name)};
  if (!dense_or_moe.contains(name)) return {};
  const auto [of_dense, of_moe] = dense_or_moe.at(name);
  return TapId{layer, config.layers.at(layer).moe ? of_moe : of_dense};
}

/// Its 32-bit elements in order. Some tensors are strided views.
std::vector<std::uint32_t> elements_of(const ggml_tensor& tensor) {
  std::vector<std::byte> stored(ggml_nbytes(&tensor));
  ggml_backend_tensor_get(&tensor, stored.data(), 0, stored.size());
  std::vector<std::uint32_t> elements(ggml_nelements(&tensor));
  const Index run = ggml_is_contiguous(&tensor) ? std::ssize(elements) : 1;
  for (Index i = 0; i < std::ssize(elements); i += run) {
    std::size_t offset = 0;
    for (Index axis = 0, rest = i; axis < GGML_MAX_DIMS; rest /= tensor.ne[axis++])
      offset += rest % tensor.ne[axis] * tensor.nb[axis];
    std::memcpy(&elements[i], &stored[offset], run * sizeof elements[i]);
  }
  return elements;
}

class TraceWriter {
 public:
  TraceWriter(const Config& config, const Sequence& sequence) {
    step5_open(&writer_, sequence.out.c_str());
    step5_tokens(&writer_, sequence.tokens.data(), sequence.length());
    for (const TapId id : sequence.taps) wanted_[id] = sequence.rows_of(config, id);
  }
  TraceWriter(const TraceWriter&) = delete;
  TraceWriter& operator=(const TraceWriter&) = delete;
  ~TraceWriter() { step5_discard(&writer_); }

  bool wants(TapId id, Index position) const {
    return wanted_.contains(id) && std::ranges::binary_search(wanted_.at(id), position);
  }

  void add(TapId id, Index position, std::span<const std::uint32_t> row) {
    step5_tap(
        &writer_, stage_of(id.tap) == Stage::layers ? static_cast<int>(id.layer) : STEP5_NO_LAYER,
        std::string(name_of(id.tap)).c_str(), id.tap == Tap::router_ids ? STEP5_I32 : STEP5_F32,
        row.data(), position, 1, std::ssize(row));
  }

  void commit() {
    if (step5_commit(&writer_) != 0) throw EnvironmentError("{}", writer_.error);
  }

 private:
  step5_writer writer_{};
  std::map<TapId, Positions> wanted_;
};

class Session {
 public:
  Session(llama_model& model, const Config& config, const Settings& settings,
          const std::vector<Sequence>& sequences)
      : config_(config), sequences_(sequences) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = 0;
    for (const Sequence& sequence : sequences) {
      traces_.emplace_back(config, sequence);
      params.n_ctx += sequence.length();
    }
    params.n_ctx = std::max<Index>(params.n_ctx, batch_rows);
    params.n_batch = params.n_ubatch = batch_rows;
    params.n_seq_max = sequences.size();
    params.kv_unified = true;  // which keeps a batch's rows in their order
    params.n_threads = params.n_threads_batch = static_cast<int>(thread_count());
    params.type_k = settings.keys;
    params.type_v = settings.values;
    params.flash_attn_type =
        settings.flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.cb_eval_user_data = this;
    params.cb_eval = [](ggml_tensor* tensor, bool is_asked, void* session) {
      return static_cast<Session*>(session)->observe(*tensor, is_asked);
    };
    context_.reset(llama_init_from_model(&model, params));
    if (!context_) throw InputError("llama.cpp refuses these cache types for this model");
  }

  void run() {
    std::vector<Row> prompts;
    std::map<Index, std::vector<Row>> steps;
    for (Index i = 0; i < std::ssize(sequences_); ++i) {
      for (Index position = 0; position < sequences_[i].length(); ++position) {
        const Index step = position - sequences_[i].prefill;
        (step < 0 ? prompts : steps[step]).push_back({i, position});
      }
    }
    for (Index first = 0; first < std::ssize(prompts); first += batch_rows) {
      decode({prompts.begin() + first,
              prompts.begin() + std::min(first + batch_rows, std::ssize(prompts))});
    }
    for (const auto& [step, rows] : steps) decode(rows);
    for (TraceWriter& trace : traces_) trace.commit();
  }

 private:
  struct Row {
    Index sequence;
    Index position;
  };

  void decode(std::vector<Row> rows) {
    rows_ = std::move(rows);
    outputs_.clear();
    seen_.clear();
    std::vector<llama_token> tokens;
    std::vector<llama_pos> positions;
    std::vector<llama_seq_id> owners;
    std::vector<std::int8_t> is_output;
    for (const Row& row : rows_) {
      const Sequence& sequence = sequences_[row.sequence];
      tokens.push_back(sequence.tokens[row.position]);
      positions.push_back(static_cast<llama_pos>(row.position));
      owners.push_back(static_cast<llama_seq_id>(row.sequence));
      // After its attention, the last layer computes only the rows that give logits.
      const bool is_wanted =
          row.position + 1 == sequence.length() ||
          traces_[row.sequence].wants({std::ssize(config_.layers) - 1, Tap::out}, row.position);
      is_output.push_back(is_wanted ? 1 : 0);
      if (is_wanted) outputs_.push_back(row);
    }
    std::vector<std::int32_t> one_each(rows_.size(), 1);
    std::vector<llama_seq_id*> owner_lists;
    owner_lists.reserve(owners.size());
    for (llama_seq_id& owner : owners) owner_lists.push_back(&owner);
    const int status = llama_decode(
        context_.get(), {static_cast<std::int32_t>(rows_.size()), tokens.data(), nullptr,
                         positions.data(), one_each.data(), owner_lists.data(), is_output.data()});
    if (status != 0) throw EnvironmentError("llama_decode returned {}", status);
  }

  /// First asks whether the tensor is wanted, and then shows it.
  bool observe(const ggml_tensor& tensor, bool is_asked) {
    const std::optional<TapId> id = tap_of(config_, tensor.name);
    if (is_asked) {
      return id && !seen_.contains(*id) && std::ranges::any_of(rows_, [&](const Row& row) {
               return traces_[row.sequence].wants(*id, row.position);
             });
    }
    seen_.insert(id.value());
    const std::vector<std::uint32_t> elements = elements_of(tensor);
    const Index width = row_width(config_, id->tap, 1);
    const std::vector<Row>& rows =
        std::ssize(elements) == width * std::ssize(rows_) ? rows_ : outputs_;
    if (std::ssize(elements) != width * std::ssize(rows)) return false;  // which fails the pass
    for (Index i = 0; i < std::ssize(rows); ++i) {
      TraceWriter& trace = traces_[rows[i].sequence];
      if (trace.wants(*id, rows[i].position))
        trace.add(*id, rows[i].position, part(std::span(elements), i, width));
    }
    return true;
  }

  const Config& config_;
  const std::vector<Sequence>& sequences_;
  std::deque<TraceWriter> traces_;
  llama_context_ptr context_;
  // Of the present pass.
  std::vector<Row> rows_;
  std::vector<Row> outputs_;
  std::set<TapId> seen_;
};

}  // namespace

void run_sequences(llama_model& model, const Config& config, const Settings& settings,
                   const std::vector<Sequence>& sequences) {
  Session(model, config, settings, sequences).run();
}

}  // namespace step5::llama
