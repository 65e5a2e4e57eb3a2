"""Correct ports with precisions that they do not declare, which must not be called `wrong`."""

import numpy as np
from numpy_mutants import MutantPort
from numpy_port import F32
from quantised_port import blocks_of, eight_bit, four_bit, nvfp4, through
from tensor_files import BF16, E4M3


class ImprecisePort(MutantPort):
    untapped = ()  # such a port has no value that these taps could hold

    def tapped(self, taps):
        return {name: x for name, x in taps.items() if name.split(".")[-1] not in self.untapped}


class PartialSums(ImprecisePort):
    def product(self, name, x, matrix):
        if name == "router_logits":
            return super().product(name, x, matrix)
        total = F32(0)
        for ours, theirs in zip(np.split(x, 8, -1), np.split(matrix, 8, -1), strict=True):
            total = through(BF16, total + through(BF16, ours @ theirs.T))
        return total


class NarrowResidual(ImprecisePort):
    def tap(self, name, value):
        is_residual = name in ("attn_residual", "out", "ffn_out")
        return super().tap(name, through(BF16, value) if is_residual else value)


class FoldedNorms(ImprecisePort):
    untapped = ("attn_norm", "ffn_norm")

    def rms_norm(self, x, weight):
        if x.ndim > 2:
            return super().rms_norm(x, weight)
        self.folded = weight + 1
        return self.norm(x, F32(1))

    def product(self, name, x, matrix):
        if name.endswith("_out"):
            return super().product(name, x, matrix)
        return super().product(name, x, through(BF16, matrix * self.folded))


class EarlyWeights(ImprecisePort):
    untapped = ("expert_act", "expert_out")

    def experts(self, name, x, ids, projection):
        if name != "expert_out":
            return super().experts(name, x, ids, projection)
        shares = self.taps[self.prefix + "router_weights"][..., None]
        return super().experts(name, through(BF16, x * shares), ids, projection) / shares


class HalfFloats(ImprecisePort):
    def begin(self, tokens, narrow=BF16, unrounded=()):
        super().begin(tokens, np.float16, unrounded)


class Tf32Router(ImprecisePort):
    def product(self, name, x, matrix):
        if name == "router_logits":
            matrix = (matrix.view(np.uint32) & np.uint32(0xFFFFE000)).view(F32)
        return super().product(name, x, matrix)


class EagerAttention(ImprecisePort):
    def attend(self, q, k, v, seen):
        scores = self.bf(self.bf(q @ k.swapaxes(1, 2)) * self.softmax_scale())
        scores = np.where(seen, scores, -np.inf)
        e = np.exp(scores - scores.max(-1, keepdims=True))
        return self.bf(e / e.sum(-1, keepdims=True)) @ v


class Everything(PartialSums, NarrowResidual, EagerAttention):
    pass


def with_cache(coded):
    class Cached(ImprecisePort):
        def cached(self, heads):
            return coded(heads).astype(F32)

    return Cached


def with_inputs(coded):
    class Coded(ImprecisePort):
        def product(self, name, x, matrix):
            is_spared = name == "router_logits" or name.startswith("expert_")
            return super().product(name, x if is_spared else coded(x), matrix)

    return Coded


def fp8_under(largest, x):
    scale = largest / F32(448)
    return through(E4M3, (x / scale).clip(-448, 448)) * scale


def calibrated_fp8(x):
    return fp8_under(np.abs(x).max(), x)


def fp8_by_head(x):
    return fp8_under(np.abs(x).max(-1, keepdims=True), x)


def asymmetric(x, size=64):
    blocks, _ = blocks_of(x, size)
    low = blocks.min(-1, keepdims=True)
    step = (blocks.max(-1, keepdims=True) - low) / 15
    return (np.round((blocks - low) / step) * step + low).reshape(x.shape)


def four_bit_by_head(x):
    step = np.abs(x).max(-1, keepdims=True) / 7
    return np.round(x / step) * step


PORTS = {
    "BF16 partial sums": PartialSums,
    "BF16 residual": NarrowResidual,
    "folded norm weights": FoldedNorms,
    "early routed weights": EarlyWeights,
    "F16": HalfFloats,
    "TF32 router": Tf32Router,
    "eager attention": EagerAttention,
    "three of those": Everything,
    "FP8 cache": with_cache(lambda x: through(E4M3, x)),
    "calibrated FP8 cache": with_cache(calibrated_fp8),
    "FP8 cache by head": with_cache(fp8_by_head),
    "8-bit cache": with_cache(eight_bit),
    "4-bit cache": with_cache(four_bit),
    "4-bit cache by head": with_cache(four_bit_by_head),
    "asymmetric 4-bit cache": with_cache(asymmetric),
    "NVFP4 cache": with_cache(nvfp4),
    "calibrated FP8 inputs": with_inputs(calibrated_fp8),
    "8-bit inputs": with_inputs(eight_bit),
}
