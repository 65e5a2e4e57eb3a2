#!/usr/bin/env python3
"""Checks that `step5 convert` writes the bytes of NVIDIA ModelOpt's NVFP4 quantiser.

Needs `pip install nvidia-modelopt`. A CPU is enough. With no folders it tries `mini` and
`mini-bf16`, with hard cases written over some of their matrices.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Imported by name, so that the linters do not need these large packages.
torch: Any = importlib.import_module("torch")
files: Any = importlib.import_module("safetensors.torch")
modelopt: Any = importlib.import_module("modelopt")
Quantizer: Any = importlib.import_module("modelopt.torch.quantization.qtensor").NVFP4QTensor

ROOT = Path(__file__).resolve().parents[2]
TIES = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        self.shard_of: dict[str, str] = index["weight_map"]

    def __getitem__(self, name: str) -> "torch.Tensor":
        with files.safe_open(self.folder / self.shard_of[name], "pt") as shard:
            return shard.get_tensor(name)

    def matrices(self, name: str) -> Iterator["torch.Tensor"]:
        """Each matrix of a tensor: BF16 as stored, or FP8 times its scales in FP32."""
        stack = self[name]
        stack = stack.reshape(-1, *stack.shape[-2:])
        if name + "_scale_inv" not in self.shard_of:
            yield from stack
            return
        for codes, scales in zip(stack, self[name + "_scale_inv"], strict=True):
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
            yield codes.float() * spread[: codes.shape[0], : codes.shape[1]]


def hard_matrices(shape: tuple[int, int]) -> list["torch.Tensor"]:
    generator = torch.Generator().manual_seed(1)
    blocks = shape[0] * shape[1] // 16
    noise = torch.randn(blocks, 16, generator=generator)
    every_scale = torch.arange(1, 127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    scales = every_scale[torch.arange(blocks) % 126, None]

    # With a largest weight of 6 · 448, g is 1 and all of these are exact.
    code_ties = scales * torch.tensor([6.0, -0.0, *TIES, *(-tie for tie in TIES)])
    midpoints = (every_scale[1:] + every_scale[:-1]) / 2
    scale_ties = noise.clamp(-1, 1) * 6 * midpoints[torch.arange(blocks) % 125, None]
    scale_ties[0, 0] = 6 * 448
    tiny_blocks = noise * 2.0 ** -(torch.arange(blocks) % 150)[:, None].float()
    zero_blocks = noise * (torch.arange(blocks) % 3 == 0)[:, None]
    cases = [code_ties, code_ties * 0.37, scale_ties, tiny_blocks, zero_blocks]
    cases += [noise * 1e-34, noise * 1e37, noise**7, noise * 0]
    return [case.reshape(shape).bfloat16() for case in cases]


def plant_hard_cases(folder: Path) -> None:
    """Replaces the first experts of every BF16 stack, and gives FP8 stacks uneven scales."""
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in files.load_file(path).items()}
        for name, tensor in tensors.items():
            if name.endswith("_scale_inv"):
                tensor[0] = 1
                tensor[1, 0] *= 1e-6
                tensor[2, 0] = 0
            elif tensor.dim() == 3 and tensor.dtype == torch.bfloat16:
                for expert, matrix in enumerate(hard_matrices(tensor.shape[1:])):
                    tensor[expert] = matrix
        files.save_file(tensors, path)


def global_scales(source: Checkpoint, name: str) -> "torch.Tensor":
    pair = {name, name.replace("gate_proj", "up_proj"), name.replace("up_proj", "gate_proj")}
    each = [[Quantizer.get_weights_scaling_factor_2(w) for w in source.matrices(n)] for n in pair]
    scales = torch.tensor(each).amax(0)
    return torch.where(scales == 0, 1.0, scales)  # ModelOpt would divide zero by zero


def compare(source: Checkpoint, converted: Checkpoint) -> bool:
    names = [n.removesuffix("_scale_2") for n in converted.shard_of if n.endswith("_scale_2")]
    weights = different = 0
    for name in names:
        theirs: dict[str, list[Any]] = {"": [], "_scale": [], "_scale_2": []}
        for w, g in zip(source.matrices(name), global_scales(source, name), strict=True):
            packed, scales, _ = Quantizer.quantize(w, 16, weights_scaling_factor_2=g)
            theirs[""].append(packed._quantized_data)
            theirs["_scale"].append(scales)
            theirs["_scale_2"].append(g)
            weights += w.numel()
        for suffix, parts in theirs.items():
            expected = torch.cat([part.flatten().view(torch.uint8) for part in parts])
            count = int((converted[name + suffix].flatten().view(torch.uint8) != expected).sum())
            if count:
                print(f"{name}{suffix}: {count} bytes differ")
            different += count
    print(f"{converted.folder.name}: {different} bytes differ for {weights} weights")
    return weights > 0 and different == 0


def compare_fixture(step5: Path, fixture: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, fixture)
        subprocess.run(
            [step5, "synth", fixture, "--out", source], check=True, stdout=subprocess.PIPE
        )
        plant_hard_cases(source)
        convert = ["convert", "--recipe", "all", "--model", str(source), "--out", str(out)]
        subprocess.run([step5, *convert], check=True, stdout=subprocess.PIPE)
        return compare(Checkpoint(source), Checkpoint(out))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step5", type=Path, default=ROOT / "build" / "step5")
    parser.add_argument("--folders", type=Path, nargs=2, metavar=("SOURCE", "CONVERTED"))
    arguments = parser.parse_args()
    print(f"ModelOpt {modelopt.__version__}, torch {torch.__version__}")
    if arguments.folders:
        return 0 if compare(*map(Checkpoint, arguments.folders)) else 1
    results = [compare_fixture(arguments.step5, fixture) for fixture in ("mini", "mini-bf16")]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
