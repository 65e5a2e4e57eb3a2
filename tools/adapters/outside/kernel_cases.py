"""Runs an engine's GPU kernels on a folder from `step5 vectors`, without the rest of the engine."""

import argparse
import importlib.util
import json
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file, save_file

E4M3_LARGEST = 448


class Case:
    """`case["q"]` is an input, on the GPU."""

    def __init__(self, settings: dict[str, Any], inputs: dict[str, torch.Tensor]) -> None:
        self.settings = settings
        self._inputs = inputs

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._inputs[name]

    def count(self, name: str) -> int:
        return int(self.settings[name])

    def rope_table(self) -> torch.Tensor:
        """BF16 cosines and then sines, for each position up to the case's last."""
        span = self.count("rope_span")
        frequencies = self.settings["rope_theta"] ** (torch.arange(0, span, 2) / span)
        angles = torch.outer(torch.arange(int(self["positions"][-1]) + 1), 1 / frequencies).cuda()
        return torch.cat([angles.cos(), angles.sin()], dim=1).bfloat16()

    def summary_pages(self, regions_in_page: int) -> torch.Tensor:
        """The summaries' bytes, as [pages, regions, dim]."""
        codes = self["summaries"].view(torch.uint8)
        padded = torch.nn.functional.pad(codes, (0, 0, 0, -len(codes) % regions_in_page))
        return padded.unflatten(0, (-1, regions_in_page))

    def bounded_queries(self) -> torch.Tensor:
        """The indexer's. Kernels saturate as they cast to E4M3, where PyTorch 2.11 gives NaN."""
        return self["q"].clamp(-E4M3_LARGEST, E4M3_LARGEST)


def read_case(folder: Path, entry: dict[str, Any]) -> Case:
    """An input with an extent comes as the rows that are not zero."""
    tensors = load_file(folder / entry["id"] / "inputs.safetensors", device="cuda")
    for name, described in entry["inputs"].items():
        if "extent" in described:
            given = tensors[name]
            tensors[name] = given.new_zeros((described["extent"], *given.shape[1:]))
            tensors[name][tensors[f"{name}.rows"]] = given
    return Case(entry["settings"], tensors)


def ints(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def enter_packages(*names: str) -> None:
    """Makes the modules in these packages importable, without running the packages' own code."""
    if names[0] in sys.modules:
        return
    spec = importlib.util.find_spec(names[0])
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"{names[0]} is not found: install it, or unzip its wheel into PYTHONPATH")
    root = Path(spec.submodule_search_locations[0]).parent
    for name in names:
        stand_in(name, __path__=[str(root.joinpath(*name.split(".")))])


def stand_in(name: str, **contents: object) -> None:
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents)


def run_kernels(kernels: Mapping[str, Callable[[Case], torch.Tensor]]) -> None:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("vectors", type=Path, help=f"real-size cases of {','.join(kernels)}")
    parser.add_argument("outputs", type=Path, help="the folder for `step5 check-op`")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("these kernels need a GPU, and PyTorch finds none")
    failures = 0
    for entry in json.loads((arguments.vectors / "manifest.json").read_text())["cases"]:
        target = arguments.outputs / entry["id"] / "output.safetensors"
        target.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
        if entry["op"] not in kernels:
            print(f"{entry['id']}: the engine has no Step-5 kernel for it", file=sys.stderr)
            continue
        try:
            output = kernels[entry["op"]](read_case(arguments.vectors, entry))
            target.parent.mkdir(parents=True, exist_ok=True)
            save_file({"output": output.cpu().contiguous()}, target)
        except Exception:
            print(f"{entry['id']}: {traceback.format_exc(limit=-3)}", file=sys.stderr)
            failures += 1
    sys.exit(f"{failures} cases raised an error" if failures else 0)
