"""The NumPy port as a single-GPU engine would have it: 4-bit weights, coded inputs and cache."""

import ml_dtypes
import numpy as np
from numpy_port import F32, Port
from tensor_files import BF16, E4M3


def through(dtype, x):
    return x.astype(dtype).astype(F32)


def blocks_of(x, size):
    blocks = x.reshape(*x.shape[:-1], -1, size)
    return blocks, np.abs(blocks).max(-1, keepdims=True)


def four_bit(matrix):
    blocks, largest = blocks_of(matrix, 32)
    scale = np.maximum(through(np.float16, largest / 7), 1e-30)
    return (np.round(blocks / scale).clip(-8, 7) * scale).reshape(matrix.shape)


def eight_bit(x):
    """Blocks of 32 with an F16 scale, and ties away from zero."""
    blocks, largest = blocks_of(x, 32)
    scale = np.maximum(largest, 1e-30) / F32(127)
    ratios = blocks * (1 / scale)
    codes = np.sign(ratios) * np.floor(np.abs(ratios) + 0.5)
    return (codes * through(np.float16, scale)).reshape(x.shape)


def nvfp4(x):
    blocks, largest = blocks_of(x, 16)
    outer = np.maximum(np.abs(x).max(-1), 1e-30)[..., None, None] / F32(6 * 448)
    scale = through(E4M3, (largest / 6 / outer).clip(0, 448)) * outer
    ratios = (blocks / np.maximum(scale, 1e-30)).clip(-6, 6)
    return (through(ml_dtypes.float4_e2m1fn, ratios) * scale).reshape(x.shape)


class QuantisedPort(Port):
    def __init__(self, folder):
        super().__init__(folder)
        for name in [name for name in self.weights if name.endswith("_scale_inv")]:
            stack = name.removesuffix("_scale_inv")
            scales = self.weights.pop(name).repeat(128, 1).repeat(128, 2)
            self.weights[stack] = self.weights[stack].astype(F32) * scales
        self.matrices = {
            name: four_bit(value.astype(F32))
            for name, value in self.weights.items()
            if value.ndim > 1 and not name.endswith("moe.gate.weight")
        }
        self.weights |= self.matrices

    def run(self, tokens, narrow=BF16, inputs=eight_bit, cache=np.float16, ranks=1, fault=None):
        self.inputs, self.cache, self.ranks, self.fault = inputs, cache, ranks, fault
        window = self.config["sliding_window"]
        self.config["sliding_window"] += fault == "window-off-by-one"
        taps = super().run(tokens, narrow)
        self.config["sliding_window"] = window
        return taps

    def cached(self, heads):
        return self.cache(heads) if self.cache is eight_bit else through(self.cache, heads)

    def product(self, name, x, matrix):
        x = self.inputs(x)
        if self.ranks == 1 or not name.endswith("_out"):
            return x @ matrix.T
        total = F32(0)
        for ours, theirs in zip(
            np.split(x, self.ranks, -1), np.split(matrix, self.ranks, -1), strict=True
        ):
            total = through(BF16, total + through(BF16, ours @ theirs.T))
        return total

    def tap(self, name, value):
        if (name, self.fault) in {("router_logits", "router-bf16"), ("ffn_out", "shared-add-bf16")}:
            value = through(BF16, value)
        if (name, self.fault) == ("router_weights", "router-scale-twice"):
            value = 3 * value
        return super().tap(name, self.bf(value) if name == "embed" else value)
