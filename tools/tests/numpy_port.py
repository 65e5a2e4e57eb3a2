"""A port in NumPy that shares no code with the project: what the checker meets in the field."""

import json

import numpy as np
import tensor_files
from tensor_files import BF16, E4M3

F32 = np.float32


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rounding_to(dtype):
    return lambda x: x.astype(dtype).astype(F32)


def rope_frequencies(theta, span):
    return 1 / F32(theta) ** (np.arange(0, span, 2, dtype=F32) / F32(span))


class Port:
    """Each step that a subclass may take differently is a method."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())["text_config"]
        self.weights = {}
        for shard in folder.glob("*.safetensors"):
            self.weights |= tensor_files.load(shard)

    def run(self, tokens, narrow=BF16, unrounded=()):
        """`narrow` stands in for BF16, and the roundings named in `unrounded` are dropped."""
        self.begin(tokens, narrow, unrounded)
        r = self.tap("embed", self.weights["model.embed_tokens.weight"][tokens].astype(F32))
        for layer in range(self.config["num_hidden_layers"]):
            r = self.run_layer(layer, r)
        self.prefix = ""
        self.head(r)
        return self.taps

    def begin(self, tokens, narrow=BF16, unrounded=()):
        self.taps = {"tokens": np.asarray(tokens)}
        self.unrounded = unrounded
        self.bf = rounding_to(narrow)
        self.fp8 = (
            (lambda x: x) if narrow is F32 else lambda x: rounding_to(E4M3)(x.clip(-448, 448))
        )
        self.prefix = ""

    def run_layer(self, layer, r):
        self.layer, self.prefix = layer, f"layers.{layer}."
        r = self.tap("attn_residual", r + self.attention(r))
        return self.tap("out", r + self.feed_forward(r))

    def head(self, r):
        x = self.round("final_norm", self.rms_norm(self.bf(r), self.w("norm.weight")))
        self.round(
            "logits", self.product("logits", x[-1:], self.weights["lm_head.weight"].astype(F32))
        )

    def w(self, name):
        return self.weights[f"model.{self.prefix}{name}"].astype(F32)

    def tap(self, name, value):
        self.taps[self.prefix + name] = value
        return value

    def maybe_round(self, name, value):
        return value if name in self.unrounded else self.bf(value)

    def round(self, name, value):
        return self.tap(name, self.maybe_round(name, value))

    def matmul(self, a, b):
        return a @ b

    def product(self, name, x, matrix):
        return self.matmul(x, matrix.T)

    def cached(self, heads):
        return heads

    def linear(self, name, x, weight):
        return self.round(name, self.product(name, x, self.w(weight + ".weight")))

    def norm(self, x, scale, eps=1e-5):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + F32(eps)) * scale

    def rms_norm(self, x, weight):
        return self.norm(x, weight + 1)

    def head_norm(self, heads, weight):
        return self.rms_norm(heads, self.w(weight))

    def layer_norm(self, x, weight, bias):
        return self.norm(x - x.mean(-1, keepdims=True), weight) + bias

    def rope(self, name, heads, span):
        return self.round(name, self.rotate(name, heads, self.frequencies(name, span)))

    def frequencies(self, name, span):
        return rope_frequencies(self.config["rope_theta"][self.layer], span)

    def positions(self, name, count):
        return np.arange(count, dtype=F32)

    def rotate(self, name, heads, frequencies):
        heads, span = self.maybe_round("before rope", heads).copy(), 2 * len(frequencies)
        angles = (self.positions(name, len(heads))[:, None] * frequencies)[:, None]
        c, s = self.bf(np.cos(angles)), self.bf(np.sin(angles))
        a, b = np.split(heads[..., :span], 2, -1)
        heads[..., :span] = np.concatenate([a * c - b * s, a * s + b * c], -1)
        return heads

    def attention_inputs(self, r):
        count, dim = len(r), self.config["head_dim"]
        x = self.round("attn_norm", self.rms_norm(r, self.w("input_layernorm.weight")))
        q, k, v, g = (self.linear(f"{n}_proj", x, f"self_attn.{n}_proj") for n in "qkvg")
        q, k, v = (each.reshape(count, -1, dim) for each in (q, k, v))
        span = round(dim * self.config["partial_rotary_factors"][self.layer])
        q = self.rope("q_rope", self.head_norm(q, "self_attn.q_norm.weight"), span)
        k = self.rope("k_rope", self.head_norm(k, "self_attn.k_norm.weight"), span)
        return x, q, k, v, g

    def attention(self, r):
        x, q, k, v, g = self.attention_inputs(r)
        groups = self.groups_of_heads(q.shape[1], k.shape[1])
        age = np.arange(len(r))[:, None] - np.arange(len(r))
        if self.config["layer_types"][self.layer] == "full_attention":
            seen = self.in_selection(self.indexer(x, k.shape[1])[groups], age)
        else:
            seen = self.in_window(age)
        k, v = (self.cached(each)[:, groups].swapaxes(0, 1) for each in (k, v))
        heads = self.attend(q.swapaxes(0, 1), k, v, seen & (age >= 0))
        return self.attention_output(heads.swapaxes(0, 1), g)

    def attention_output(self, heads, g):
        heads = self.round("attn_heads", heads)
        gated = self.round("attn_gated", heads * self.gates(g)[..., None])
        return self.linear("attn_out", gated.reshape(len(g), -1), "self_attn.o_proj")

    def attend(self, q, k, v, seen):
        """The first axis is the head."""
        scores = np.where(seen, self.scores(q, k), -np.inf)
        e = np.exp(scores - scores.max(-1, keepdims=True))
        return self.matmul(self.maybe_round("attention weights", e), v) / e.sum(-1, keepdims=True)

    def scores(self, q, k):
        return self.matmul(q, k.swapaxes(1, 2)) * self.softmax_scale()

    def groups_of_heads(self, heads, groups):
        return np.arange(heads) // (heads // groups)

    def in_window(self, age):
        return age < self.config["sliding_window"]

    def in_selection(self, chosen, age):
        return chosen

    def softmax_scale(self):
        return F32(self.config["head_dim"] ** -0.5)

    def gates(self, g):
        return self.maybe_round("gate", sigmoid(g))

    def indexer(self, x, groups):
        """[group, query, key]: whether the key's region was chosen."""
        count, sparse = len(x), self.config["sparse_config"]
        dim, topk = sparse["proxy_dim"], sparse["topk"]

        def weight(name):
            return self.bf(self.w("self_attn.sparse_indexer_" + name))

        q = self.linear("index_q_proj", x, "self_attn.sparse_indexer_q").reshape(count, -1, dim)
        k = self.linear("index_k_proj", x, "self_attn.sparse_indexer_k")[:, None]
        z = self.linear("index_z", x, "self_attn.sparse_indexer_z")
        head_scale = F32((q.shape[1] // groups) ** -0.5)
        shares = self.bf(self.product("index_weights", x, weight("w.weight"))) * head_scale
        shares = self.tap("index_weights", shares)
        q = self.rope("index_q", self.rms_norm(q, weight("q_norm.weight")), 32)
        k = self.layer_norm(k, weight("k_norm.weight"), weight("k_norm.bias"))
        k = self.rope("index_k", k, 32)

        k, z = (each[: count // 8 * 8].reshape(-1, 8, dim) for each in (k, z))
        summaries = self.tap("summaries", self.fp8(self.bf(self.pool(k, z))))
        matches = self.relu(self.matmul(self.fp8(q), summaries.T)) * shares[..., None]
        scores = self.tap("region_scores", self.sum_heads(matches, groups))

        ids = np.full((count, groups, topk), -1)
        seen = np.zeros((groups, count, count), bool)
        for p, group in np.ndindex(count, groups):
            best = self.best_regions(scores[p, group, : p // 8], topk)
            ids[p, group, : len(best)] = best
            seen[group, p] = np.isin(np.arange(count) // 8, [*best, p // 8])
        self.tap("region_ids", ids)
        return seen

    def pool(self, k, z):
        e = np.exp(z - z.max(1, keepdims=True))
        return (e * k).sum(1) / e.sum(1)

    def relu(self, matches):
        return np.maximum(matches, 0)

    def sum_heads(self, matches, groups):
        return matches.reshape(len(matches), groups, -1, matches.shape[-1]).sum(2)

    def best_regions(self, scores, topk):
        return np.argsort(-scores, kind="stable")[:topk]

    def swiglu(self, name, gate, up, limit=7):
        return self.round(name, np.minimum(gate * sigmoid(gate), limit) * up.clip(-limit, limit))

    def mlp(self, name, x, module):
        gate = self.linear(f"{name}_gate", x, f"{module}.gate_proj")
        up = self.linear(f"{name}_up", x, f"{module}.up_proj")
        return self.linear(
            f"{name}_out", self.swiglu(f"{name}_act", gate, up), f"{module}.down_proj"
        )

    def expert_inputs(self, x):
        blocks = x.reshape(*x.shape[:-1], -1, 128)
        s = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-10) / F32(448)
        return (self.fp8(blocks / s) * s).reshape(x.shape)

    def experts(self, name, x, ids, projection):
        weight = f"moe.{projection}_proj.weight"
        stack = self.w(weight)
        if f"model.{self.prefix}{weight}_scale_inv" in self.weights:
            stack = stack * self.w(weight + "_scale_inv").repeat(128, 1).repeat(128, 2)
            x = self.expert_inputs(x)
        x = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
        y = np.empty((*ids.shape, stack.shape[1]), F32)
        for expert in np.unique(ids):
            y[ids == expert] = self.product(name, x[ids == expert], stack[expert])
        return self.round(name, y)

    def affinities(self, logits):
        return sigmoid(logits)

    def best_experts(self, p, bias):
        return np.argsort(p + bias)[:, -8:]

    def shares(self, p, ids):
        p = np.take_along_axis(p, ids, 1)
        return 3 * p / p.sum(1, keepdims=True)

    def combine(self, routed, shared):
        return routed + shared

    def feed_forward(self, r):
        x = self.round("ffn_norm", self.rms_norm(r, self.w("post_attention_layernorm.weight")))
        if self.layer not in self.config["moe_layer_list"]:
            return self.mlp("mlp", x, "mlp")
        logits = self.product("router_logits", x, self.w("moe.gate.weight"))
        p = self.affinities(self.tap("router_logits", logits))
        ids = self.tap("router_ids", self.best_experts(p, self.w("moe.router_bias")))
        shares = self.tap("router_weights", self.shares(p, ids))
        gate = self.experts("expert_gate", x[:, None], ids, "gate")
        up = self.experts("expert_up", x[:, None], ids, "up")
        outputs = self.experts("expert_out", self.swiglu("expert_act", gate, up), ids, "down")
        routed = self.round("routed_out", (outputs * shares[..., None]).sum(1))
        return self.tap("ffn_out", self.combine(routed, self.mlp("shared", x, "share_expert")))
