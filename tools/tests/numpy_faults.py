"""Faults seeded by the NumPy port's own code, so that the checker cannot share a mistake."""

from dataclasses import dataclass

import numpy as np
from numpy_port import F32, rope_frequencies
from varied_port import PLAIN, VariedPort

# The `wrong` faults of docs/faults.md that need no NVFP4 weights, each in its first form.
CATALOGUED = (
    "norm-plain-scale", "norm-eps", "qk-norm-missing", "rope-interleaved", "rope-full-span",
    "rope-one-theta", "rope-head-frequencies", "index-rope-interleaved", "index-k-rmsnorm",
    "summary-plain-mean", "score-no-relu", "score-all-heads", "regions-tie-high",
    "regions-by-magnitude", "regions-current-in-budget", "window-off-by-one",
    "window-on-full-layers", "dense-past-topk", "gqa-interleaved", "attn-scale-ssmax",
    "gate-missing", "swiglu-swapped", "swiglu-no-clamp", "router-softmax", "router-bias-ignored",
    "router-bias-in-weights", "router-no-renorm", "router-scale-missing", "router-scale-twice",
    "fp8-scale-transposed", "fp8-scale-missing", "fp8-scale-inverted", "shared-scaled",
    "rope-half-span", "attn-scale-ssmax-log", "fp8-scale-rounded-up", "shared-per-rank",
)  # fmt: skip

# Those that do.
OF_NVFP4 = ("nvfp4-nibbles-swapped", "nvfp4-scale-inverted", "nvfp4-gate-scale-for-up")

# The others, with the fields of `Fault` that each needs.
UNCATALOGUED = {
    "routed-factor": {"factor"},
    "shared-factor": {"factor"},
    "dense-factor": {"factor"},
    "attention-factor": {"factor"},
    "head-factor": {"factor", "head"},
    "expert-factor": {"factor", "expert"},
    "softmax-factor": {"factor"},
    "stale-cache-row": {"position"},
    "short-product": {"product", "ignored"},
}

FACTOR_ON_TAP = {
    "routed_out": "routed-factor",
    "shared_out": "shared-factor",
    "mlp_out": "dense-factor",
    "attn_out": "attention-factor",
}
E2M1 = np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], F32)
QK = ("q_rope", "k_rope")


@dataclass(frozen=True)
class Fault:
    name: str
    layer: int | None = None  # None is every layer
    factor: float | None = None
    head: int | None = None
    expert: int | None = None
    position: int | None = None  # has the key and value of the position before it
    product: str | None = None  # the product's tap, such as "attn_out"
    ignored: int | None = None  # how many of its last inputs it leaves out

    def __post_init__(self):
        if self.name not in (*CATALOGUED, *OF_NVFP4, *UNCATALOGUED):
            raise ValueError(f"no fault is called {self.name}")
        given = {key for key, value in vars(self).items() if value is not None} - {"name", "layer"}
        needed = UNCATALOGUED.get(self.name, set())
        if given != needed:
            raise ValueError(f"{self.name} takes {sorted(needed)}, not {sorted(given)}")
        if any(value is not None and value < 1 for value in (self.position, self.ignored)):
            raise ValueError(f"{self.name} needs a number of at least 1")


class SeededPort(VariedPort):
    def run(self, tokens, fault=None, precision="none", freedoms=PLAIN, logits=False):
        """`fault` is a `Fault`, the id of one for every layer, or None for a correct port."""
        self.fault = Fault(fault) if isinstance(fault, str) else fault
        return super().run(tokens, precision, freedoms, logits)

    def has(self, name):
        if self.fault is None or self.fault.name != name:
            return False
        return self.fault.layer is None or self.prefix == f"layers.{self.fault.layer}."

    def is_full(self):
        return self.config["layer_types"][self.layer] == "full_attention"

    def w(self, name):
        if self.has("swiglu-swapped"):
            ours, other = (".gate_", ".up_") if ".gate_" in name else (".up_", ".gate_")
            name = name.replace(ours, other)
        if f"model.{self.prefix}{name}_scale_2" in self.weights:
            return self.from_nvfp4(name)
        weight = super().w(name)
        if name.endswith("_scale_inv"):
            experts, rows, columns = weight.shape
            if self.has("fp8-scale-transposed"):
                return weight.reshape(experts, columns, rows).swapaxes(1, 2)
            if self.has("fp8-scale-missing"):
                return np.ones_like(weight)
            if self.has("fp8-scale-inverted"):
                return 1 / weight
            if self.has("fp8-scale-rounded-up"):
                return np.exp2(np.ceil(np.log2(weight)))
        return weight

    def from_nvfp4(self, name):
        packed = super().w(name).astype(np.uint8)
        order = -1 if self.has("nvfp4-nibbles-swapped") else 1
        codes = np.stack([packed & 15, packed >> 4][::order], -1).reshape(*packed.shape[:-1], -1)
        owner = name.replace(".up_", ".gate_") if self.has("nvfp4-gate-scale-for-up") else name
        overall = super().w(owner + "_scale_2")[..., None, None]
        if self.has("nvfp4-scale-inverted"):
            overall = 1 / overall
        return E2M1[codes] * super().w(name + "_scale").repeat(16, -1) * overall

    def round(self, name, value):
        """A factor comes before the rounding, so that the tap still has the right type."""
        if name in FACTOR_ON_TAP and self.has(FACTOR_ON_TAP[name]):
            value = value * F32(self.fault.factor)
        if name == "attn_heads" and self.has("head-factor"):
            value[:, self.fault.head] *= F32(self.fault.factor)
        if name == "expert_out" and self.has("expert-factor"):
            ids = self.taps[self.prefix + "router_ids"]
            value[ids == self.fault.expert] *= F32(self.fault.factor)
        return super().round(name, value)

    def product(self, name, x, matrix):
        if self.has("short-product") and name == self.fault.product:
            # Zero weights, not zero inputs: the inputs' block scales stay as they were.
            matrix = matrix.copy()
            matrix[:, -self.fault.ignored :] = 0
        return super().product(name, x, matrix)

    # Norms and RoPE

    def norm(self, x, scale, eps=1e-5):
        return super().norm(x, scale, 1e-6 if self.has("norm-eps") else eps)

    def rms_norm(self, x, weight):
        return self.norm(x, weight) if self.has("norm-plain-scale") else super().rms_norm(x, weight)

    def head_norm(self, heads, weight):
        return heads if self.has("qk-norm-missing") else super().head_norm(heads, weight)

    def layer_norm(self, x, weight, bias):
        if self.has("index-k-rmsnorm"):
            return self.norm(x, weight) + bias
        return super().layer_norm(x, weight, bias)

    def frequencies(self, name, span):
        if name in QK:
            if self.has("rope-one-theta"):
                return rope_frequencies(1e4, span)
            if self.has("rope-full-span"):
                return super().frequencies(name, self.config["head_dim"])
            if self.has("rope-half-span") and self.is_full():
                return super().frequencies(name, self.config["head_dim"] // 2)
            if self.has("rope-head-frequencies"):
                return super().frequencies(name, self.config["head_dim"])[: span // 2]
        return super().frequencies(name, span)

    def rotate(self, name, heads, frequencies):
        if not self.has("rope-interleaved" if name in QK else "index-rope-interleaved"):
            return super().rotate(name, heads, frequencies)
        span = 2 * len(frequencies)
        order = np.r_[0:span:2, 1:span:2, span : heads.shape[-1]]
        return super().rotate(name, heads[..., order], frequencies)[..., np.argsort(order)]

    # The indexer

    def pool(self, k, z):
        return k.mean(1) if self.has("summary-plain-mean") else super().pool(k, z)

    def relu(self, matches):
        return matches if self.has("score-no-relu") else super().relu(matches)

    def sum_heads(self, matches, groups):
        if self.has("score-all-heads"):
            return super().sum_heads(matches, 1).repeat(groups, 1)
        return super().sum_heads(matches, groups)

    def best_regions(self, scores, topk):
        if self.has("regions-tie-high"):
            return len(scores) - 1 - super().best_regions(scores[::-1], topk)
        if self.has("regions-by-magnitude"):
            scores = np.abs(scores)
        return super().best_regions(scores, topk - self.has("regions-current-in-budget"))

    # Attention

    def in_window(self, age):
        return super().in_window(age - self.has("window-off-by-one"))

    def in_selection(self, chosen, age):
        if self.has("window-on-full-layers"):
            return self.in_window(age)
        return np.ones_like(chosen) if self.has("dense-past-topk") else chosen

    def groups_of_heads(self, heads, groups):
        if self.has("gqa-interleaved"):
            return np.arange(heads) % groups
        return super().groups_of_heads(heads, groups)

    def cached(self, heads):
        if self.has("stale-cache-row"):
            heads = heads.copy()
            heads[self.fault.position] = heads[self.fault.position - 1]
        return heads

    def softmax_scale(self):
        if self.has("attn-scale-ssmax") and self.is_full():
            return self.w("self_attn.ssmax_s")[:, None, None]
        if self.has("attn-scale-ssmax-log") and self.is_full():
            lengths = np.arange(1, len(self.taps["tokens"]) + 1, dtype=F32)[:, None]
            return self.w("self_attn.ssmax_s")[:, None, None] * np.log(lengths)
        return super().softmax_scale() * F32(self.fault.factor if self.has("softmax-factor") else 1)

    def gates(self, g):
        return np.ones_like(g) if self.has("gate-missing") else super().gates(g)

    # Feed-forward

    def swiglu(self, name, gate, up, limit=7):
        return super().swiglu(name, gate, up, np.inf if self.has("swiglu-no-clamp") else limit)

    def affinities(self, logits):
        if self.has("router-softmax"):
            e = np.exp(logits - logits.max(1, keepdims=True))
            return e / e.sum(1, keepdims=True)
        return super().affinities(logits)

    def best_experts(self, p, bias):
        return super().best_experts(p, 0 if self.has("router-bias-ignored") else bias)

    def shares(self, p, ids):
        if self.has("router-no-renorm"):
            return 3 * np.take_along_axis(p, ids, 1)
        if self.has("router-bias-in-weights"):
            p = p + self.w("moe.router_bias")
        shares = super().shares(p, ids)
        if self.has("router-scale-missing"):
            return shares / 3
        return 3 * shares if self.has("router-scale-twice") else shares

    def combine(self, routed, shared):
        if self.has("shared-per-rank"):
            return super().combine(routed + shared, shared)
        return super().combine(routed, 3 * shared if self.has("shared-scaled") else shared)
