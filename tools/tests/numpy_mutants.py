"""Faults that are in no catalogue, drawn at random and seeded into one layer of the NumPy port."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy_port import F32, sigmoid
from varied_port import VariedPort

ATTENTION_TAPS = (
    "attn_norm", "q_proj", "k_proj", "v_proj", "g_proj", "q_rope", "k_rope", "attn_heads",
    "attn_gated", "attn_out", "attn_residual", "ffn_norm", "out",
)  # fmt: skip
INDEXER_TAPS = (
    "index_q_proj", "index_k_proj", "index_z", "index_weights", "index_q", "index_k", "summaries",
    "region_scores",
)  # fmt: skip
DENSE_TAPS = ("mlp_gate", "mlp_up", "mlp_act", "mlp_out")
EXPERT_TAPS = ("expert_gate", "expert_up", "expert_act", "expert_out")
MOE_TAPS = (
    *EXPERT_TAPS, "router_logits", "router_weights", "routed_out", "shared_gate", "shared_up",
    "shared_act", "shared_out", "ffn_out",
)  # fmt: skip
UNROUNDED_TAPS = (
    "attn_residual", "out", "index_weights", "region_scores", "router_logits", "router_weights",
    "ffn_out",
)  # fmt: skip


@dataclass(frozen=True)
class Mutation:
    family: str
    text: str
    layer: int
    hook: str  # the port's method, or the tap, that is replaced
    replacement: Callable  # takes the port, the correct method and its arguments; or a tap's values


class MutantPort(VariedPort):
    def run_mutant(self, tokens, layer, residual, mutation=None):
        """The taps of one layer, with its input."""
        self.begin(tokens.astype(np.int32))
        self.mutation = mutation
        self.taps[f"layers.{layer - 1}.out" if layer else "embed"] = residual
        is_method = mutation is not None and hasattr(VariedPort, mutation.hook)
        if is_method:
            correct = getattr(self, mutation.hook)
            setattr(self, mutation.hook, lambda *args: mutation.replacement(self, correct, *args))
        try:
            with np.errstate(all="ignore"):
                self.run_layer(layer, residual)
        finally:
            self.mutation = None
            if is_method:
                delattr(self, mutation.hook)
        return self.taps

    mutation = None

    def mutated(self, name, value):
        if self.mutation is None or self.mutation.hook != name:
            return value
        return self.mutation.replacement(self, value.copy()).astype(F32)

    def round(self, name, value):
        return super().round(name, self.mutated(name, value))

    def pool(self, k, z):
        return self.mutated("summaries", super().pool(k, z))

    def tap(self, name, value):
        return super().tap(name, self.mutated(name, value) if name in UNROUNDED_TAPS else value)

    def expert_ids(self):
        return self.taps[self.prefix + "router_ids"]


class Mutator:
    """Each `draw_` method gives the words for a fault, the hook, and what replaces it."""

    def __init__(self, config, tokens, seed):
        self.random = np.random.default_rng([seed, *b"mutation"])
        self.config, self.tokens = config, tokens
        self.layer = self.between(0, config["num_hidden_layers"])
        self.is_full = config["layer_types"][self.layer] == "full_attention"
        self.is_moe = self.layer in config["moe_layer_list"]

    def mutation(self):
        shares = {"constant": 2, "index": 2, "mask": 2, "head": 1, "block": 2, "rows": 1}
        shares |= {"expert": 3} if self.is_moe else {}
        family = self.one_of([name for name, share in shares.items() for _ in range(share)])
        text, hook, replacement = getattr(self, f"draw_{family}")()
        return Mutation(family, text, self.layer, hook, replacement)

    def one_of(self, choices):
        return choices[self.between(0, len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high))

    def factor(self):
        """Off by 2% to 60%, the small errors as often as the large ones."""
        size = np.exp(self.random.uniform(np.log(0.02), np.log(0.6)))
        return F32(round(1 + self.one_of([-1, 1]) * size, 3))

    def value_taps(self):
        feed_forward = MOE_TAPS if self.is_moe else DENSE_TAPS
        return ATTENTION_TAPS + feed_forward + INDEXER_TAPS * self.is_full

    def product_taps(self):
        ends = ("_proj", "_gate", "_up", "_out", "_z", "_logits")
        sums = ("routed_out", "ffn_out")
        return [tap for tap in self.value_taps() if tap.endswith(ends) and tap not in sums]

    def damage(self):
        """What happens to some of a tap's values."""
        factor, shift = self.factor(), self.factor() - 1
        return self.one_of([
            (f"times {factor:.3f}", lambda x: x * factor),
            (f"times {factor:.3f}", lambda x: x * factor),
            ("zero", np.zeros_like),
            ("negated", np.negative),
            ("one column late", lambda x: np.roll(x, 1, -1)),
            ("from the row before", lambda x: np.roll(x, 1, 0)),
            (f"plus {shift:.3f} of their size", lambda x: x + shift * x.std()),
            ("clipped at twice their size", lambda x: x.clip(-2 * x.std(), 2 * x.std())),
        ])  # fmt: skip

    def damaging(self, tap, where, mask_of):
        what, damage = self.damage()
        return f"{tap}: {where} {what}", tap, lambda p, x: np.where(mask_of(p, x), damage(x), x)

    def draw_head(self):
        tap = self.one_of(["q_rope", "k_rope", "attn_heads", "attn_gated"])
        head = self.between(0, 2 if tap == "k_rope" else self.config["num_attention_heads"])
        return self.damaging(
            tap, f"head {head}", lambda _, x: (np.arange(x.shape[1]) == head)[:, None]
        )

    def draw_rows(self):
        start, step = self.between(1, self.tokens // 8) * 8, self.one_of([2, 4, 16])
        where, chosen = self.one_of([
            (f"rows from {start}", lambda p: p >= start),
            (f"row {start - 1}", lambda p: p == start - 1),
            (f"every row in {step}", lambda p: p % step == step - 1),
            ("all rows", lambda p: p >= 0),
        ])  # fmt: skip

        def mask_of(_, x):
            positions = np.arange(len(x)) * (self.tokens // len(x))
            return chosen(positions).reshape(-1, *[1] * (x.ndim - 1))

        return self.damaging(self.one_of(self.value_taps()), where, mask_of)

    def draw_expert(self):
        expert = self.between(0, self.config["moe_num_experts"])
        other = (expert + 1) % self.config["moe_num_experts"]
        tap = self.one_of(EXPERT_TAPS)

        def misread(port, correct, name):
            stack = correct(name)
            if name.startswith("moe.") and "_proj.weight" in name:
                stack[expert] = stack[other]
            return stack

        def without_weakest(_, correct, p, ids):
            shares = correct(p, ids)
            return np.where(shares == shares.min(1, keepdims=True), 0, shares)

        def one_expert():
            return self.damaging(
                tap, f"expert {expert}", lambda p, _: (p.expert_ids() == expert)[..., None]
            )

        never = np.arange(self.config["moe_num_experts"]) == expert
        return self.one_of([
            one_expert(),
            one_expert(),
            one_expert(),
            (f"expert {expert} has the weights of {other}", "w", misread),
            (f"expert {expert} is never chosen", "best_experts",
             lambda _, correct, p, bias: correct(p, bias - 10 * never)),
            ("the weakest expert has no weight", "shares", without_weakest),
            ("the experts' weights are one slot late", "shares",
             lambda _, correct, p, ids: np.roll(correct(p, ids), 1, 1)),
        ])  # fmt: skip

    def draw_block(self):
        size, place = self.one_of([8, 16, 32, 64]), self.random.random()

        def block_of(width):
            first = int(place * max(width // size, 1)) * size
            return (np.arange(width) >= first) & (np.arange(width) < first + min(size, width // 2))

        if self.between(0, 2):
            where = f"{size} columns at {place:.2f} of the row"
            return self.damaging(
                self.one_of(self.value_taps()), where, lambda _, x: block_of(x.shape[-1])
            )
        tap, factor = self.one_of(self.product_taps()), self.one_of([0, 2, self.factor()])

        def product(_, correct, name, x, matrix):
            scale = np.where(block_of(matrix.shape[1]) & (name == tap), F32(factor), F32(1))
            return correct(name, x, matrix * scale)

        return f"{tap}: {size} inputs at {place:.2f} of K times {factor:.3f}", "product", product

    def draw_mask(self):
        count, first = self.one_of([1, 2, 4, 8, 16]), self.between(0, self.tokens - 16)
        head, chunk = self.between(0, self.config["num_attention_heads"]), self.one_of([16, 32, 48])
        p, k = np.indices((self.tokens, self.tokens))
        lost = (k >= first) & (k < first + count) & (k != p)
        in_head = (np.arange(self.config["num_attention_heads"]) == head)[:, None, None]
        text, edit = self.one_of([
            (f"keys {first} to {first + count - 1} are lost", lambda seen: seen & ~lost),
            (f"head {head} loses keys {first} to {first + count - 1}",
             lambda seen: seen & ~(lost & in_head)),
            ("the first key is lost", lambda seen: seen & ((k > 0) | (p == 0))),
            (f"the first {count} keys are always seen", lambda seen: seen | (k < count) & (k <= p)),
            ("the query's own key is lost", lambda seen: seen & ((k != p) | (p % 8 == 0))),
            ("the next key is seen", lambda seen: seen | (k == p + 1)),
            (f"a chunk of {chunk} sees no earlier one", lambda seen: seen & (k >= p - p % chunk)),
            (f"keys more than {count + 5} back are lost", lambda seen: seen & (p - k <= count + 5)),
            ("the whole last page of 8 is seen", lambda seen: seen | (k // 8 == p // 8)),
        ])  # fmt: skip
        return text, "attend", lambda _, correct, q, k, v, seen: correct(q, k, v, edit(seen))

    def draw_index(self):
        start, offset = self.between(8, self.tokens - 4), self.one_of([-2, -1, 1, 3, 64])
        rotated = self.one_of([("q_rope",), ("k_rope",), ("q_rope", "k_rope")])
        rows = np.arange(self.tokens)

        def placing(text, positions):
            def placed(_, correct, name, count):
                return positions.astype(F32) if name in rotated else correct(name, count)

            return f"{' and '.join(rotated)}: {text}", "positions", placed

        def reading(text, keys, values):
            return text, "attend", lambda _, f, q, k, v, seen: f(q, k[:, keys], v[:, values], seen)

        stale = np.where(rows == start, start - 8, rows)
        late = np.where(rows >= start, rows - 1, rows)
        choices = [
            placing(f"positions from {start} are off by {offset}", rows + offset * (rows >= start)),
            placing(f"positions start again at {start}", rows - start * (rows >= start)),
            placing(f"positions stop at {start}", np.minimum(rows, start)),
            reading(f"key {start} is stale", stale, rows),
            reading(f"value {start} is stale", rows, stale),
            reading(f"values from {start} are one row late", rows, late),
            ("the gates are one head late", "gates", lambda _, f, g: np.roll(f(g), 1, 1)),
            ("the groups are one head late", "groups_of_heads", lambda _, f, *a: np.roll(f(*a), 1)),
        ]
        of_indexer = [
            ("the oldest region is never chosen", "best_regions",
             lambda _, f, s, topk: f(s[1:], topk) + 1 if len(s) > topk else f(s, topk)),
            ("the newest past region is always chosen", "best_regions",
             lambda _, f, s, topk: f(np.where(np.arange(len(s)) == len(s) - 1, np.inf, s), topk)),
            ("a summary's weights are one token late", "pool",
             lambda _, f, k, z: f(k, np.roll(z, 1, 1))),
        ]  # fmt: skip
        return self.one_of(choices + of_indexer * 2 * self.is_full)

    def draw_constant(self):
        factor, cap = self.factor(), self.one_of([4, 8, 15, 30])
        limit, eps = self.one_of([3, 4.5, 6, 8]), self.one_of([0.03, 0.1, 0.5])
        span, power = self.one_of([16, 32, 48, 128]), self.one_of([0.8, 0.95, 1.1])
        age = np.abs(np.subtract(*np.indices((self.tokens, self.tokens)))).astype(F32)

        def activating(text, function):
            def swiglu(port, _, name, gate, up):
                return port.round(name, np.minimum(function(gate), 7) * up.clip(-7, 7))

            return text, "swiglu", swiglu

        def with_sink(port, _, q, k, v, seen):
            e = np.where(seen, np.exp(port.scores(q, k)), 0)
            return e @ v / (e.sum(-1, keepdims=True) + 1)

        def of_heads(frequencies):
            return lambda _, f, name, n: frequencies(f, name, n) if "_rope" in name else f(name, n)

        choices = [
            (f"softmax scale times {factor:.3f}", "softmax_scale", lambda _, f: f() * factor),
            (f"scores capped at {cap}", "scores", lambda _, f, *a: cap * np.tanh(f(*a) / cap)),
            (f"scores fall by 1/{cap * 4} a token", "scores",
             lambda _, f, *a: f(*a) - age / (cap * 4)),
            ("a sink in the softmax", "attend", with_sink),
            (f"SwiGLU limit {limit}", "swiglu", lambda _, f, *a: f(*a, limit)),
            activating(f"SiLU's slope times {factor:.3f}", lambda g: g * sigmoid(factor * g)),
            activating("GELU for SiLU", lambda g: g * sigmoid(F32(1.702) * g)),
            (f"eps {eps}", "norm", lambda _, f, x, scale: f(x, scale, eps)),
            (f"{factor:.3f} added to the norms' weights", "rms_norm",
             lambda _, f, x, w: f(x, w + factor - 1)),
            (f"RoPE over {span} dimensions", "frequencies",
             of_heads(lambda f, name, _: f(name, span))),
            (f"theta to the power {power}", "frequencies",
             of_heads(lambda f, *a: f(*a) ** F32(power))),
            (f"RoPE's angles times {factor:.3f}", "frequencies",
             of_heads(lambda f, *a: f(*a) * factor)),
            (f"the gate's logit times {factor:.3f}", "gates", lambda _, f, g: f(g * factor)),
        ]  # fmt: skip
        of_router = [
            (f"the router's logits times {factor:.3f} in the sigmoid", "affinities",
             lambda _, f, logits: f(logits * factor)),
            (f"the router's bias times {factor:.3f}", "best_experts",
             lambda _, f, p, bias: f(p, bias * factor)),
            (f"routed scale times {factor:.3f}", "shares", lambda _, f, *a: f(*a) * factor),
            (f"shared expert times {factor:.3f}", "combine", lambda _, f, a, b: f(a, b * factor)),
        ]  # fmt: skip
        return self.one_of(choices + of_router * self.is_moe)
