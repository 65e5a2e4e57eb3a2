"""The NumPy port in each way that it may be correct: a declared precision, and free choices."""

from dataclasses import dataclass

import numpy as np
from numpy_port import F32, Port
from quantised_port import blocks_of, eight_bit, nvfp4, through
from tensor_files import BF16, E4M3


def fp8(x):
    blocks, largest = blocks_of(x, 128)
    scale = np.maximum(largest, 1e-10) / F32(448)
    return (through(E4M3, (blocks / scale).clip(-448, 448)) * scale).reshape(x.shape)


# What every product does to its inputs, and how a profile says so.
PRECISIONS = {
    "none": (np.asarray, "default"),
    "fp8": (fp8, "fp8"),
    "int8": (eight_bit, {"type": "int8", "block": 32, "scale": "f16"}),
    "nvfp4": (nvfp4, "nvfp4"),
}


def profile_of(precision):
    declared = {} if precision == "none" else {"product_inputs": {"all": PRECISIONS[precision][1]}}
    return {"format": "step5-profile", "version": 1} | declared


def in_fp64(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(F32)


def split_k(parts):
    def matmul(a, b):
        pairs = zip(np.array_split(a, parts, -1), np.array_split(b, parts, -2), strict=True)
        return sum(left @ right for left, right in pairs)

    return matmul


SUMS = {"blas": np.matmul, "fp64": in_fp64, "split-2": split_k(2), "split-8": split_k(8)}


@dataclass(frozen=True)
class Freedoms:
    """What a port need not declare."""

    sums: str = "blas"
    rounds_attention_weights: bool = True

    @classmethod
    def drawn(cls, seed):
        random = np.random.default_rng([seed, *b"freedoms"])
        return cls(str(random.choice(list(SUMS))), bool(random.integers(2)))


PLAIN = Freedoms()


class VariedPort(Port):
    precision, freedoms = "none", PLAIN

    def __init__(self, folder):
        super().__init__(folder)
        # Widening the weights would otherwise be most of each run.
        for name, value in self.weights.items():
            if name.startswith("model.layers."):
                self.weights[name] = value.astype(F32)

    def run(self, tokens, precision="none", freedoms=PLAIN, logits=False):
        """Stops after the last layer, unless `logits` are wanted."""
        self.precision, self.freedoms, self.logits = precision, freedoms, logits
        unrounded = () if freedoms.rounds_attention_weights else ("attention weights",)
        with np.errstate(over="ignore"):  # the sigmoid of a very negative gate is rightly zero
            return super().run(tokens, BF16, unrounded)

    def head(self, r):
        if self.logits:
            super().head(r)

    def matmul(self, a, b):
        return SUMS[self.freedoms.sums](a, b)

    def product(self, name, x, matrix):
        return super().product(name, PRECISIONS[self.precision][0](x), matrix)

    def expert_inputs(self, x):
        """A declared coding takes the place of the FP8 experts' own."""
        return super().expert_inputs(x) if self.precision == "none" else x


def layer_outputs(taps, dtype=F32):
    outputs = {name: value.astype(dtype) for name, value in taps.items() if name.endswith(".out")}
    return {"tokens": taps["tokens"].astype(np.int32)} | outputs
