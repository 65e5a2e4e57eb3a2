"""The model in PyTorch's own kernels, with the rounding points of docs/model.md."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_weights import FP8_BLOCK, Weights

# The fused kernels that take a mask: the first on a CPU, the second on a GPU.
FUSED_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


@dataclass(frozen=True)
class Fault:
    kind: str
    layer: int
    tap: str = ""
    number: int = 0  # a head, an expert, a position or a count of inputs
    factor: float = 1


def fp8(x: Tensor) -> Tensor:
    return x.float().clamp(-448, 448).to(torch.float8_e4m3fn).float()


def quantised(x: Tensor) -> Tensor:
    blocks = x.float().unflatten(-1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) * (1 / 448)
    return (fp8(blocks * scales.reciprocal()) * scales).flatten(-2)


def norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (weight + 1)).bfloat16()


def swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    gate, up = gate.float(), up.float()
    return ((gate * torch.sigmoid(gate)).clamp(max=limit) * up.clamp(-limit, limit)).bfloat16()


def rope(heads: Tensor, span: int, theta: float) -> Tensor:
    exponents = torch.arange(0, span, 2, device=heads.device).float() * (1 / span)
    positions = torch.arange(len(heads), device=heads.device).float()
    angles = positions[:, None, None] * torch.pow(theta, exponents).reciprocal()
    cos, sin = angles.cos().bfloat16().float(), angles.sin().bfloat16().float()
    a, b = heads[..., :span].float().chunk(2, -1)
    rotated = torch.cat([a * cos - b * sin, a * sin + b * cos], -1)
    return torch.cat([rotated.bfloat16(), heads[..., span:]], -1)


def has_fp8_experts(config: dict[str, Any], layer: int) -> bool:
    settings = config.get("quantization_config")
    module = f"model.layers.{layer}.moe.experts.w13_weight"
    return settings is not None and module not in settings.get("modules_to_not_convert", [])


class Layer:
    def __init__(
        self,
        weights: Weights,
        index: int,
        faults: list[Fault],
        record: Callable[[str, Tensor], None],
    ) -> None:
        self.weights, self.config, self.index, self.record = weights, weights.config, index, record
        self.faults = [fault for fault in faults if fault.layer == index]
        self.prefix = f"model.layers.{index}."
        self.eps = self.config["rms_norm_eps"]

    def __call__(self, r: Tensor) -> Tensor:
        x = self.normed("attn_norm", r, "input_layernorm")
        r = self.tap("attn_residual", r + self.attention(x))
        x = self.normed("ffn_norm", r, "post_attention_layernorm")
        if self.index not in self.config["moe_layer_list"]:
            width, limit = self.config["intermediate_size"], self.setting("swiglu_limits")
            return self.tap("out", r + self.mlp("mlp", x, "mlp", width, limit))
        width, limit = self.config["share_expert_dim"], self.setting("swiglu_limits_shared")
        shared = self.mlp("shared", x, "share_expert", width, limit)
        return self.tap("out", r + self.tap("ffn_out", self.routed(x).float() + shared))

    def setting(self, key: str) -> float:
        return float(self.config[key][self.index])

    def tap(self, name: str, value: Tensor) -> Tensor:
        self.record(f"layers.{self.index}.{name}", value)
        return value

    def seeded(self, kind: str) -> list[Fault]:
        return [fault for fault in self.faults if fault.kind == kind]

    def inputs_of(self, tap: str, x: Tensor) -> Tensor:
        for fault in self.seeded("last-block"):
            if fault.tap == tap:
                x = x.clone()
                x[..., -fault.number :] = 0
        return x

    def product(self, tap: str, x: Tensor, module: str, outputs: int, addend: str = "") -> Tensor:
        x = self.inputs_of(tap, x)
        matrix = self.weights.matrix(self.prefix + module, outputs, x.shape[-1])
        if not self.seeded(addend):
            return functional.linear(x, matrix)
        # Scaled before the one rounding, so that the fault adds no noise of its own.
        y = functional.linear(x.float(), matrix.float())
        for fault in self.seeded(addend):
            y *= fault.factor
        return y.bfloat16()

    def linear(self, tap: str, x: Tensor, module: str, outputs: int, addend: str = "") -> Tensor:
        return self.tap(tap, self.product(tap, x, module, outputs, addend))

    def normed(self, tap: str, r: Tensor, module: str) -> Tensor:
        weight = self.weights.vector(f"{self.prefix}{module}.weight", r.shape[-1])
        return self.tap(tap, norm(r, weight, self.eps))

    def rotated(self, name: str, x: Tensor) -> Tensor:
        dim = self.config["head_dim"]
        weight = self.weights.vector(f"{self.prefix}self_attn.{name}_norm.weight", dim, 0.5)
        span = round(dim * self.setting("partial_rotary_factors"))
        heads = norm(x.unflatten(1, (-1, dim)), weight, self.eps)
        return self.tap(f"{name}_rope", rope(heads, span, self.setting("rope_theta")))

    def attention(self, x: Tensor) -> Tensor:
        count, hidden = x.shape
        heads, groups = self.config["num_attention_heads"], self.config["num_attention_groups"]
        dim = self.config["head_dim"]
        q = self.rotated("q", self.linear("q_proj", x, "self_attn.q_proj", heads * dim))
        k = self.rotated("k", self.linear("k_proj", x, "self_attn.k_proj", groups * dim))
        v = self.linear("v_proj", x, "self_attn.v_proj", groups * dim).view(count, groups, dim)
        gates = self.linear("g_proj", x, "self_attn.g_proj", heads)
        for fault in self.seeded("stale-row"):
            k[fault.number], v[fault.number] = k[fault.number - 1], v[fault.number - 1]

        seen = torch.ones(groups, count, count, dtype=torch.bool, device=x.device).tril()
        if self.config["layer_types"][self.index] == "full_attention":
            chosen = self.chosen_keys(x)
            seen = seen if self.seeded("dense-past-topk") else seen & chosen
        else:
            seen = seen.triu(1 - self.config["sliding_window"])

        # Groups stand where a batch would, since each has a mask of its own.
        q, k, v = (
            each.view(count, groups, -1, dim)
            .permute(1, 2, 0, 3)
            .expand(groups, heads // groups, count, dim)
            .contiguous()
            for each in (q, k, v)
        )
        with sdpa_kernel(FUSED_ATTENTION):
            y = functional.scaled_dot_product_attention(q, k, v, attn_mask=seen[:, None])
        y = y.permute(2, 0, 1, 3).reshape(count, heads, dim)
        for fault in self.seeded("head"):
            y[:, fault.number] = y[:, fault.number].float() * fault.factor
        gates = torch.sigmoid(gates.float()).bfloat16()
        gated = self.tap("attn_gated", self.tap("attn_heads", y) * gates[..., None])
        return self.linear("attn_out", gated.flatten(1), "self_attn.o_proj", hidden, "attention")

    def region_scores(self, x: Tensor) -> Tensor:
        """[query, group, complete region]"""
        sparse, groups = self.config["sparse_config"], self.config["num_attention_groups"]
        heads, dim = sparse["sparse_indexer_num_heads"], sparse["proxy_dim"]
        span, size = sparse["sparse_indexer_rope_dim"], sparse["region_block_size"]
        module, theta = "self_attn.sparse_indexer_", self.setting("rope_theta")

        def narrowed(name: str, mean: float = 0) -> Tensor:
            return self.weights.vector(self.prefix + module + name, dim, mean).bfloat16().float()

        q = self.linear("index_q_proj", x, module + "q", heads * dim).view(-1, heads, dim)
        k = self.linear("index_k_proj", x, module + "k", dim).float()
        z = self.linear("index_z", x, module + "z", dim)
        shares = self.product("index_weights", x, module + "w", heads).float()
        shares = self.tap("index_weights", shares * (heads // groups) ** -0.5)
        q = self.tap("index_q", rope(norm(q, narrowed("q_norm.weight"), self.eps), span, theta))
        scale, bias = narrowed("k_norm.weight", 1), narrowed("k_norm.bias")
        k = functional.layer_norm(k, (dim,), scale, bias, self.eps).bfloat16()
        k = self.tap("index_k", rope(k[:, None], span, theta))

        regions = len(x) // size
        k, z = (each[: regions * size].float().view(regions, size, dim) for each in (k, z))
        e = torch.exp(z - z.amax(1, keepdim=True))
        summaries = fp8(((e * k).sum(1) / e.sum(1).clamp(min=1e-20)).bfloat16())
        matches = functional.linear(fp8(q), self.tap("summaries", summaries))
        if not self.seeded("score-no-relu"):
            matches = matches.relu()
        scores = (matches * shares[..., None]).unflatten(1, (groups, -1)).sum(2)
        return self.tap("region_scores", scores)

    def chosen_keys(self, x: Tensor) -> Tensor:
        """[group, query, key]: whether the key's region is one that the query attends to."""
        sparse = self.config["sparse_config"]
        budget = sparse["topk"] - bool(self.seeded("regions-current-in-budget"))
        scores = self.region_scores(x)
        count, groups, regions = scores.shape
        region_of = torch.arange(count, device=x.device) // sparse["region_block_size"]
        own = region_of[:, None, None].expand(count, groups, 1)
        too_late = torch.arange(regions, device=x.device) >= own
        # Adding zero turns -0 into 0, which a sort by bits would rank apart.
        scores = (scores + 0.0).masked_fill(too_late, -torch.inf)
        best = scores.sort(dim=-1, descending=True, stable=True).indices[..., :budget]
        self.tap("region_ids", torch.cat([best.masked_fill(best >= own, -1), own], -1))
        chosen = torch.zeros(count, groups, regions + 1, dtype=torch.bool, device=x.device)
        chosen.scatter_(2, torch.cat([torch.minimum(best, own), own], -1), True)
        return chosen.index_select(2, region_of).transpose(0, 1).contiguous()

    def mlp(self, name: str, x: Tensor, module: str, width: int, limit: float) -> Tensor:
        gate = self.linear(f"{name}_gate", x, f"{module}.gate_proj", width)
        up = self.linear(f"{name}_up", x, f"{module}.up_proj", width)
        act = self.tap(f"{name}_act", swiglu(gate, up, limit))
        return self.linear(f"{name}_out", act, f"{module}.down_proj", x.shape[1], name)

    def experts(self, tap: str, x: Tensor, ids: Tensor, projection: str, outputs: int) -> Tensor:
        """x is [token, 1 or slot, input], and the result [token, slot, output]."""
        module = f"{self.prefix}moe.{projection}_proj"
        shape = (self.config["moe_num_experts"], outputs, x.shape[-1])
        if has_fp8_experts(self.config, self.index):
            stack, x = self.weights.fp8_stack(module, *shape), quantised(x)
        else:
            stack = self.weights.matrix(module, *shape)
        order = ids.flatten().argsort(stable=True)
        counts = torch.bincount(ids.flatten(), minlength=len(stack)).tolist()
        rows = self.inputs_of(tap, x).expand(*ids.shape, -1).flatten(0, 1)[order].split(counts)
        parts = [functional.linear(each, stack[e]) for e, each in enumerate(rows) if len(each)]
        return torch.cat(parts).bfloat16()[order.argsort()].view(*ids.shape, outputs)

    def routed(self, x: Tensor) -> Tensor:
        config, hidden = self.config, x.shape[1]
        experts, width = config["moe_num_experts"], config["moe_intermediate_size"]
        router = self.weights.matrix(self.prefix + "moe.gate", experts, hidden)
        bias = self.weights.vector(self.prefix + "moe.router_bias", experts, 2, 0.05)
        logits = functional.linear(self.inputs_of("router_logits", x).float(), router.float())
        scores = torch.sigmoid(self.tap("router_logits", logits)) + bias
        ranking = scores.sort(dim=-1, descending=True, stable=True).indices
        ids = self.tap("router_ids", ranking[:, : config["moe_top_k"]])
        p = (scores - bias).gather(1, ids)
        shares = config["moe_router_scaling_factor"] * p / (p.sum(1, keepdim=True) + 1e-20)
        self.tap("router_weights", shares)

        gate = self.tap("expert_gate", self.experts("expert_gate", x[:, None], ids, "gate", width))
        up = self.tap("expert_up", self.experts("expert_up", x[:, None], ids, "up", width))
        act = self.tap("expert_act", swiglu(gate, up, self.setting("swiglu_limits")))
        y = self.experts("expert_out", act, ids, "down", hidden)
        for fault in self.seeded("expert"):
            y = torch.where(ids[..., None] == fault.number, y.float() * fault.factor, y).bfloat16()
        terms = self.tap("expert_out", y) * shares[..., None]
        total = (terms[:, :-1] if self.seeded("last-slot-dropped") else terms).sum(1)
        for fault in self.seeded("routed"):
            total *= fault.factor
        return self.tap("routed_out", total.bfloat16())


def finish(weights: Weights, r: Tensor) -> tuple[Tensor, Tensor]:
    """`final_norm`, and the last row of `logits`."""
    config, hidden = weights.config, r.shape[1]
    x = norm(r.bfloat16(), weights.vector("model.norm.weight", hidden), config["rms_norm_eps"])
    return x, functional.linear(x[-1:], weights.matrix("lm_head", config["vocab_size"], hidden))
