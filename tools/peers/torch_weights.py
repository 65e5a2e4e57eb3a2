"""The weights of synth:FIXTURE:SEED, drawn on a PyTorch device. See docs/fixtures.md."""

import math
import sys
from typing import Any

import torch

INCREMENT = 0x9E3779B97F4A7C15
MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
FP8_BLOCK = 128
FP8_DEVIATION = 96
KERNEL_BLOCK = 1024

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None
else:

    @triton.jit(do_not_specialize=["state", "count"])  # type: ignore[untyped-decorator]
    def draw_kernel(
        out: torch.Tensor, state: tl.int64, count: tl.int32, step: tl.float32, block: tl.constexpr
    ) -> None:
        index = tl.program_id(0) * block + tl.arange(0, block)
        z = index.to(tl.uint64) * 0x9E3779B97F4A7C15 + state.to(tl.uint64)
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        z = z ^ (z >> 31)
        low, high = z.to(tl.uint32), (z >> 32).to(tl.uint32)
        total = ((low & 0xFFFF) + (low >> 16) + (high & 0xFFFF) + (high >> 16)).to(tl.int32)
        tl.store(out + index, (total - 131070).to(tl.float32) * step, mask=index < count)


def signed(value: int) -> int:
    """The int64 with the same low 64 bits: PyTorch has no unsigned arithmetic that wide."""
    return (value + 2**63) % 2**64 - 2**63


def state_at(seed: int, name: str, index: int) -> int:
    key = 0xCBF29CE484222325
    for byte in f"{seed}/{name}".encode():
        key = (key ^ byte) * 0x100000001B3 % 2**64
    return signed(key + (index + 1) * INCREMENT)


def random_bits(state: int, count: int, device: str) -> torch.Tensor:
    z = torch.arange(count, device=device).mul_(signed(INCREMENT)).add_(state)
    # The masks undo the sign extension of a signed shift.
    for shift, factor in MIXERS:
        z.bitwise_xor_((z >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(signed(factor))
    return z.bitwise_xor_((z >> 31).bitwise_and_(2**33 - 1))


def random_tokens(seed: int, count: int, vocabulary: int) -> torch.Tensor:
    bits = random_bits(state_at(seed, "tokens", 0), count, "cpu").tolist()
    return torch.tensor([z % 2**64 % vocabulary for z in bits])


def draw_plain(state: int, count: int, step: float, device: str) -> torch.Tensor:
    z = random_bits(state, count, device)
    halves = z.view(torch.int32)
    pairs = (halves & 0xFFFF).add_((halves >> 16).bitwise_and_(0xFFFF))
    return (pairs[0::2] + pairs[1::2]).sub_(131070).float().mul_(step)


def draw_triton(state: int, count: int, step: float, device: str) -> torch.Tensor:
    out = torch.empty(count, dtype=torch.float32, device=device)
    draw_kernel[(triton.cdiv(count, KERNEL_BLOCK),)](out, state, count, step, KERNEL_BLOCK)
    return out


def verify_kernel(device: str) -> None:
    for state in (1, -(2**63) + 12345, state_at(1, "test", 2**33)):
        case = (state, 5003, 0.02 / 37837)
        if not torch.equal(draw_triton(*case, device).cpu(), draw_plain(*case, "cpu")):
            sys.exit("the Triton kernel draws other weights than the plain formula")


def gain(name: str) -> float:
    gains = {"gate_proj": 3, "up_proj": 3, "down_proj": 0.125, "lm_head": 2}
    return next((value for part, value in gains.items() if part in name), 1)


class Weights:
    """Keeps what it has drawn until `forget`, so that several runs can share a layer."""

    def __init__(self, config: dict[str, Any], seed: int, device: str) -> None:
        self.config, self.seed, self.device = config, seed, device
        self.kept: dict[str, torch.Tensor] = {}
        self.draw_piece = draw_plain
        # A piece fits the CPU's cache, or is worth a launch on the GPU.
        self.piece = 2**15 if device == "cpu" else 2**26
        if device != "cpu" and triton is None:
            print("Triton is absent: drawing the weights with plain PyTorch", file=sys.stderr)
        elif device != "cpu":
            verify_kernel(device)
            self.draw_piece = draw_triton

    def forget(self) -> None:
        self.kept.clear()

    def draw(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        deviation: float,
        mean: float = 0,
        first: int = 0,
    ) -> torch.Tensor:
        out = torch.empty(math.prod(shape), dtype=dtype, device=self.device)
        for start in range(0, len(out), self.piece):
            part = out[start : start + self.piece]
            state = state_at(self.seed, name, first + start)
            values = self.draw_piece(state, len(part), deviation / 37837, self.device)
            # The mean is added out here, where no compiler can fuse it with the product.
            part.copy_(values + mean if mean else values)
        return out.view(shape)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        name, hidden = "model.embed_tokens.weight", self.config["hidden_size"]
        rows = [
            self.draw(name, (hidden,), torch.bfloat16, 0.02, first=token * hidden)
            for token in tokens.tolist()
        ]
        return torch.stack(rows)

    def vector(self, name: str, size: int, mean: float = 0, spread: float = 0.25) -> torch.Tensor:
        if name not in self.kept:
            self.kept[name] = self.draw(name, (size,), torch.float32, spread, mean)
        return self.kept[name]

    def matrix(self, module: str, *shape: int) -> torch.Tensor:
        name = module + ".weight"
        if name not in self.kept:
            deviation = gain(name) / math.sqrt(shape[-1])
            self.kept[name] = self.draw(name, shape, torch.bfloat16, deviation)
        return self.kept[name]

    def fp8_stack(self, module: str, experts: int, outputs: int, inputs: int) -> torch.Tensor:
        """Dequantised, in FP32."""
        name = module + ".weight"
        if name not in self.kept:
            rows, columns = outputs // FP8_BLOCK, inputs // FP8_BLOCK
            mean = gain(name) / math.sqrt(inputs) / FP8_DEVIATION
            scales = self.draw(
                name + "_scale_inv", (experts, rows, 1, columns, 1), torch.float32, mean / 4, mean
            )
            blocks = (experts, rows, FP8_BLOCK, columns, FP8_BLOCK)
            stack = self.draw(name, blocks, torch.float8_e4m3fn, FP8_DEVIATION).float()
            self.kept[name] = stack.mul_(scales).view(experts, outputs, inputs)
        return self.kept[name]
