// A naive engine: BF16 weights, one token at a time, and dense attention in place of DSA.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <span>

#include "arithmetic.hpp"
#include "checkpoint.hpp"
#include "step5_trace.h"

class Engine {
 public:
  /// Writes the taps named in `wanted` to `trace`.
  Engine(Checkpoint& weights, step5_writer& trace, std::set<std::string> wanted)
      : weights_(weights), config_(weights.config), trace_(trace), wanted_(std::move(wanted)) {}

  void step(std::int32_t token, bool needs_logits) {
    step5_tokens(&trace_, &token, 1);
    const std::int64_t hidden = config_.at("hidden_size");
    const auto row = weights_["model.embed_tokens.weight"].begin() + token * hidden;
    layer_ = STEP5_NO_LAYER;
    Floats r = tap("embed", Floats(row, row + hidden));
    for (layer_ = 0; layer_ < config_.at("num_hidden_layers"); ++layer_) {
      r = tap("attn_residual", sum(r, attention(r)));
      r = tap("out", sum(r, feed_forward(r)));
    }
    layer_ = STEP5_NO_LAYER;
    const Floats x = tap("final_norm", norm(bf(r), "norm"));
    if (needs_logits) tap("logits", bf(product(x, weights_["lm_head.weight"])));
    ++position_;
  }

 private:
  // All that tracing needs. BF16 values may be written as F32.
  template <class Value>
  std::vector<Value> tap(const std::string& name, std::vector<Value> row) {
    if (wanted_.contains(prefix() + name)) {
      step5_tap(&trace_, layer_, name.c_str(), std::is_integral_v<Value> ? STEP5_I32 : STEP5_F32,
                row.data(), position_, 1, std::ssize(row));
    }
    return row;
  }

  Floats attention(const Floats& r) {
    const Floats x = tap("attn_norm", norm(r, "input_layernorm"));
    Floats q = tap("q_proj", linear(x, "self_attn.q_proj"));
    const Floats k = tap("k_proj", linear(x, "self_attn.k_proj"));
    values_[layer_].push_back(tap("v_proj", linear(x, "self_attn.v_proj")));
    const Floats g = tap("g_proj", linear(x, "self_attn.g_proj"));
    q = tap("q_rope", rope(norm(q, "self_attn.q_norm")));
    keys_[layer_].push_back(tap("k_rope", rope(norm(k, "self_attn.k_norm"))));
    Floats heads = tap("attn_heads", attend(q, keys_[layer_], values_[layer_]));
    for (std::size_t i = 0; i < heads.size(); ++i) heads[i] *= bf(sigmoid(g[i / head_]));
    return tap("attn_out", linear(tap("attn_gated", bf(heads)), "self_attn.o_proj"));
  }

  Floats attend(const Floats& q, std::span<const Floats> keys, std::span<const Floats> values) {
    const std::size_t window = config_.at("sliding_window");
    if (setting("layer_types") == "sliding_attention" && keys.size() > window) {
      keys = keys.last(window);
      values = values.last(window);
    }
    Floats out(q.size()), scores(keys.size());
    for (std::size_t at = 0; at < q.size(); at += head_) {
      const std::size_t group = at / head_ / (q.size() / keys[0].size()) * head_;
      for (std::size_t t = 0; t < keys.size(); ++t) {
        scores[t] = dot(&q[at], &keys[t][group], head_) / std::sqrt(float(head_));
      }
      const float largest = std::ranges::max(scores);
      float total = 0;
      for (std::size_t t = 0; t < keys.size(); ++t) {
        const float e = std::exp(scores[t] - largest);
        add_scaled(&out[at], &values[t][group], bf(e), head_);
        total += e;
      }
      for (std::size_t d = 0; d < head_; ++d) out[at + d] /= total;
    }
    return bf(out);
  }

  Floats rope(Floats x) const {
    const std::size_t half = std::lround(head_ * double(setting("partial_rotary_factors"))) / 2;
    const float theta = setting("rope_theta");
    for (std::size_t j = 0; j < half; ++j) {
      const float angle = float(position_) * (1 / std::pow(theta, float(j) * (1 / float(half))));
      const float c = bf(std::cos(angle)), s = bf(std::sin(angle));
      for (std::size_t i = j; i < x.size(); i += head_) {
        const float a = x[i], b = x[i + half];
        x[i] = bf(a * c - b * s);
        x[i + half] = bf(a * s + b * c);
      }
    }
    return x;
  }

  Floats feed_forward(const Floats& r) {
    const Floats x = tap("ffn_norm", norm(r, "post_attention_layernorm"));
    if (!moe_layers_.contains(layer_)) return mlp(x, "mlp", "mlp");

    Floats p = tap("router_logits", product(x, weight("moe.gate.weight")));
    std::ranges::transform(p, p.begin(), sigmoid);
    const Floats scores = sum(p, weight("moe.router_bias"));
    std::vector<std::int32_t> ids(p.size());
    std::iota(ids.begin(), ids.end(), 0);
    std::ranges::stable_sort(ids, [&](int a, int b) { return scores[a] > scores[b]; });
    ids.resize(config_.at("moe_top_k"));

    const float scale = config_.at("moe_router_scaling_factor");
    float total = 0;
    for (const int id : tap("router_ids", ids)) total += p[id];
    Floats shares, routed(x.size());
    for (const int id : ids) {
      shares.push_back(p[id] / total * scale);
      add_scaled(routed.data(), expert(x, id, p.size()).data(), shares.back(), x.size());
    }
    tap("router_weights", shares);
    return tap("ffn_out", sum(tap("routed_out", bf(routed)), mlp(x, "shared", "share_expert")));
  }

  Floats expert(const Floats& x, std::size_t id, std::size_t experts) {
    const auto project = [&](const Floats& input, const std::string& name) {
      const std::span<const float> stack = weight("moe." + name + "_proj.weight");
      return bf(product(input, stack.subspan(id * stack.size() / experts, stack.size() / experts)));
    };
    return project(swiglu(project(x, "gate"), project(x, "up"), setting("swiglu_limits")), "down");
  }

  Floats mlp(const Floats& x, const std::string& name, const std::string& module) {
    const Floats gate = tap(name + "_gate", linear(x, module + ".gate_proj"));
    const Floats up = tap(name + "_up", linear(x, module + ".up_proj"));
    const float limit = setting(name == "shared" ? "swiglu_limits_shared" : "swiglu_limits");
    const Floats act = tap(name + "_act", swiglu(gate, up, limit));
    return tap(name + "_out", linear(act, module + ".down_proj"));
  }

  /// Of each run of values as long as the weight: the whole row, or a head.
  Floats norm(Floats x, const std::string& module) {
    const Floats& w = weight(module + ".weight");
    const float eps = config_.at("rms_norm_eps");
    for (std::size_t at = 0; at < x.size(); at += w.size()) {
      const float r = 1 / std::sqrt(dot(&x[at], &x[at], w.size()) / float(w.size()) + eps);
      for (std::size_t i = 0; i < w.size(); ++i) x[at + i] = bf(x[at + i] * r * (w[i] + 1));
    }
    return x;
  }

  Floats linear(const Floats& x, const std::string& module) {
    return bf(product(x, weight(module + ".weight")));
  }

  std::string prefix() const { return layer_ < 0 ? "" : "layers." + std::to_string(layer_) + "."; }
  const Floats& weight(const std::string& name) { return weights_["model." + prefix() + name]; }
  const Json& setting(const char* name) const { return config_.at(name).at(layer_); }

  Checkpoint& weights_;
  const Json& config_;
  step5_writer& trace_;
  std::set<std::string> wanted_;
  std::size_t head_ = config_.at("head_dim");
  std::set<int> moe_layers_ = config_.at("moe_layer_list");
  std::map<int, std::vector<Floats>> keys_, values_;
  int layer_ = STEP5_NO_LAYER;
  std::int64_t position_ = 0;
};
