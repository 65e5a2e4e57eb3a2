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


class Port:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())["text_config"]
        self.weights = {}
        for shard in folder.glob("*.safetensors"):
            self.weights |= tensor_files.load(shard)

    def run(self, tokens, narrow=BF16, unrounded=()):
        """`narrow` stands in for BF16, and the roundings named in `unrounded` are dropped."""
        self.taps = {"tokens": np.asarray(tokens)}
        self.unrounded = unrounded
        self.bf = rounding_to(narrow)
        self.fp8 = (
            (lambda x: x) if narrow is F32 else lambda x: rounding_to(E4M3)(x.clip(-448, 448))
        )
        self.prefix = ""
        r = self.tap("embed", self.weights["model.embed_tokens.weight"][tokens].astype(F32))
        for layer in range(self.config["num_hidden_layers"]):
            self.layer, self.prefix = layer, f"layers.{layer}."
            r = self.tap("attn_residual", r + self.attention(r))
            r = self.tap("out", r + self.feed_forward(r))
        self.prefix = ""
        x = self.round("final_norm", self.norm(self.bf(r), self.w("norm.weight") + 1))
        self.round(
            "logits", self.product("logits", x[-1:], self.weights["lm_head.weight"].astype(F32))
        )
        return self.taps

    def w(self, name):
        return self.weights[f"model.{self.prefix}{name}"].astype(F32)

    def tap(self, name, value):
        self.taps[self.prefix + name] = value
        return value

    def maybe_round(self, name, value):
        return value if name in self.unrounded else self.bf(value)

    def round(self, name, value):
        return self.tap(name, self.maybe_round(name, value))

    def product(self, name, x, matrix):
        return x @ matrix.T

    def cached(self, heads):
        return heads

    def linear(self, name, x, weight):
        return self.round(name, self.product(name, x, self.w(weight + ".weight")))

    def norm(self, x, scale):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + F32(1e-5)) * scale

    def rope(self, heads, span):
        heads = self.maybe_round("before rope", heads).copy()
        theta = F32(self.config["rope_theta"][self.layer])
        frequencies = 1 / theta ** (np.arange(0, span, 2, dtype=F32) / F32(span))
        angles = (np.arange(len(heads), dtype=F32)[:, None] * frequencies)[:, None]
        c, s = self.bf(np.cos(angles)), self.bf(np.sin(angles))
        a, b = np.split(heads[..., :span], 2, -1)
        heads[..., :span] = np.concatenate([a * c - b * s, a * s + b * c], -1)
        return heads

    def attention(self, r):
        count, dim = len(r), self.config["head_dim"]
        x = self.round("attn_norm", self.norm(r, self.w("input_layernorm.weight") + 1))
        q, k, v, g = (self.linear(f"{n}_proj", x, f"self_attn.{n}_proj") for n in "qkvg")
        q, k, v = (each.reshape(count, -1, dim) for each in (q, k, v))
        span = round(dim * self.config["partial_rotary_factors"][self.layer])
        q = self.round(
            "q_rope", self.rope(self.norm(q, self.w("self_attn.q_norm.weight") + 1), span)
        )
        k = self.round(
            "k_rope", self.rope(self.norm(k, self.w("self_attn.k_norm.weight") + 1), span)
        )

        per_group = q.shape[1] // k.shape[1]
        age = np.arange(count)[:, None] - np.arange(count)
        seen = age < self.config["sliding_window"]
        if self.config["layer_types"][self.layer] == "full_attention":
            seen = self.indexer(x, k.shape[1]).repeat(per_group, 0)
        k, v = (self.cached(each).repeat(per_group, 1).swapaxes(0, 1) for each in (k, v))
        scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * F32(dim**-0.5)
        scores = np.where(seen & (age >= 0), scores, -np.inf)
        e = np.exp(scores - scores.max(-1, keepdims=True))
        heads = self.round("attn_heads", (self.bf(e) @ v / e.sum(-1, keepdims=True)).swapaxes(0, 1))
        gated = self.round("attn_gated", heads * self.maybe_round("gate", sigmoid(g))[..., None])
        return self.linear("attn_out", gated.reshape(count, -1), "self_attn.o_proj")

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
        self.tap("index_weights", shares)
        q = self.round("index_q", self.rope(self.norm(q, weight("q_norm.weight") + 1), 32))
        k = self.norm(k - k.mean(-1, keepdims=True), weight("k_norm.weight")) + weight(
            "k_norm.bias"
        )
        k = self.round("index_k", self.rope(k, 32))

        k, z = (each[: count // 8 * 8].reshape(-1, 8, dim) for each in (k, z))
        e = np.exp(z - z.max(1, keepdims=True))
        summaries = self.tap("summaries", self.fp8(self.bf((e * k).sum(1) / e.sum(1))))
        matches = np.maximum(self.fp8(q) @ summaries.T, 0) * shares[..., None]
        scores = self.tap("region_scores", matches.reshape(count, groups, -1, len(k)).sum(2))

        ids = np.full((count, groups, topk), -1)
        seen = np.zeros((groups, count, count), bool)
        for p, group in np.ndindex(count, groups):
            best = np.argsort(-scores[p, group, : p // 8], kind="stable")[:topk]
            ids[p, group, : len(best)] = best
            seen[group, p] = np.isin(np.arange(count) // 8, [*best, p // 8])
        self.tap("region_ids", ids)
        return seen

    def swiglu(self, name, gate, up):
        return self.round(name, np.minimum(gate * sigmoid(gate), 7) * up.clip(-7, 7))

    def mlp(self, name, x, module):
        gate = self.linear(f"{name}_gate", x, f"{module}.gate_proj")
        up = self.linear(f"{name}_up", x, f"{module}.up_proj")
        return self.linear(
            f"{name}_out", self.swiglu(f"{name}_act", gate, up), f"{module}.down_proj"
        )

    def experts(self, name, x, ids, projection):
        stack = self.w(f"moe.{projection}_proj.weight")
        scales = self.weights.get(f"model.{self.prefix}moe.{projection}_proj.weight_scale_inv")
        x = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
        if scales is not None:
            stack = stack * scales.repeat(128, 1).repeat(128, 2)
            blocks = x.reshape(*ids.shape, -1, 128)
            s = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-10) / F32(448)
            x = (self.fp8(blocks / s) * s).reshape(x.shape)
        y = np.empty((*ids.shape, stack.shape[1]), F32)
        for expert in np.unique(ids):
            y[ids == expert] = self.product(name, x[ids == expert], stack[expert])
        return self.round(name, y)

    def feed_forward(self, r):
        x = self.round("ffn_norm", self.norm(r, self.w("post_attention_layernorm.weight") + 1))
        if self.layer not in self.config["moe_layer_list"]:
            return self.mlp("mlp", x, "mlp")
        logits = self.product("router_logits", x, self.w("moe.gate.weight"))
        p = sigmoid(self.tap("router_logits", logits))
        ids = self.tap("router_ids", np.argsort(p + self.w("moe.router_bias"))[:, -8:])
        p = np.take_along_axis(p, ids, 1)
        shares = self.tap("router_weights", 3 * p / p.sum(1, keepdims=True))
        gate = self.experts("expert_gate", x[:, None], ids, "gate")
        up = self.experts("expert_up", x[:, None], ids, "up")
        outputs = self.experts("expert_out", self.swiglu("expert_act", gate, up), ids, "down")
        routed = self.round("routed_out", (outputs * shares[..., None]).sum(1))
        return self.tap("ffn_out", routed + self.mlp("shared", x, "share_expert"))
