"""Turns a GGUF file into a weight overlay, for `step5 check --weights`."""

import argparse
import errno
import re
import sys
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .files import PathLike
from .geometry import Geometry
from .gguf_map import NameMap, Rule
from .overlay import Overlay

if TYPE_CHECKING:
    from gguf import ReaderTensor

Floats = NDArray[np.floating[Any]]


def convert(
    files: Sequence[PathLike],
    model: PathLike,
    out: PathLike,
    *,
    name_map: PathLike | None = None,
    layers: Container[int] | None = None,
) -> int:
    """Writes the overlay and returns how many GGUF tensors went into it.

    `files` are the parts of one GGUF model, and `model` is the checkpoint or its config.json.
    `layers` limits the layers; the embedding, the last norm and the head are always written.
    """
    geometry, names = Geometry(model), NameMap(name_map)
    plan = []
    for file in files:
        for tensor in _tensors_of(file):
            origin = f"{file}: tensor {tensor.name}"
            block = re.match(r"blk\.(\d+)\.", tensor.name)
            if block and int(block[1]) >= geometry.layers:  # multi-token prediction
                continue
            if not (found := names.find(tensor.name)):
                raise ValueError(f"{origin} has no rule, expected one in the name map (or null)")
            rule, layer = found
            if rule.to and (layer is None or layers is None or layer in layers):
                plan.append((origin, tensor, rule, _parts(origin, tensor, rule, layer, geometry)))

    with Overlay(out) as overlay:
        for done, (origin, tensor, rule, parts) in enumerate(plan, 1):
            for name, weight in _weights(origin, tensor, rule, parts, geometry):
                overlay.add(name, weight)
            if sys.stderr.isatty():
                end = "\n" if done == len(plan) else ""
                print(f"\r{done} of {len(plan)} tensors", end=end, file=sys.stderr, flush=True)
    return len(plan)


def _tensors_of(file: PathLike) -> list["ReaderTensor"]:
    import gguf

    try:
        reader = gguf.GGUFReader(Path(file))
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ValueError(f"{file}: {error}; expected a whole GGUF file") from None
    if reader.byte_order != "I":
        raise ValueError(f"{file}: has another byte order, expected this machine's")
    return reader.tensors


def _parts(
    origin: str, tensor: "ReaderTensor", rule: Rule, layer: int | None, geometry: Geometry
) -> dict[str, tuple[int, ...]]:
    """The checkpoint's tensors that this one holds, with their shapes."""
    parts = {}
    for name in (each.replace("{n}", str(layer)) for each in rule.to):
        if (shape := geometry.shape(name)) is None:
            raise ValueError(f"{origin} is mapped to {name}, expected a tensor of the checkpoint")
        parts[name] = shape
    found = tuple(int(length) for length in reversed(tensor.shape))
    axis = int(len(found) == 3)  # of the rows
    others = {shape[:axis] + shape[axis + 1 :] for shape in (found, *parts.values())}
    if len(others) > 1 or found[axis] != sum(shape[axis] for shape in parts.values()):
        expected = " + ".join(f"{list(shape)} for {name}" for name, shape in parts.items())
        raise ValueError(f"{origin} is {list(found)}, expected {expected}")
    return parts


def _weights(
    origin: str,
    tensor: "ReaderTensor",
    rule: Rule,
    parts: dict[str, tuple[int, ...]],
    geometry: Geometry,
) -> Iterator[tuple[str, Floats]]:
    """A stack goes expert by expert, since a whole one takes 9 GB as F32."""
    is_stack = len(tensor.shape) == 3
    for expert, stored in enumerate(tensor.data if is_stack else [tensor.data]):
        rest = _dequantised(origin, tensor, stored)
        if rule.plus_one:
            rest = rest.astype(np.float64) - 1  # exactly, so that the checker's 1 restores it
        for name, shape in parts.items():
            weight, rest = np.split(rest, [shape[is_stack]])
            if rule.interleaved and (rotation := geometry.rotation(name)):
                weight = _deinterleaved(weight, *rotation)
            yield name.replace(".moe.", f".moe.experts.{expert}.") if is_stack else name, weight


def _dequantised(origin: str, tensor: "ReaderTensor", stored: NDArray[Any]) -> Floats:
    import gguf

    if stored.dtype.kind == "f":
        return stored
    try:
        return gguf.dequantize(stored, tensor.tensor_type)
    except NotImplementedError:
        raise ValueError(
            f"{origin} is {tensor.tensor_type.name}, expected a type that gguf can dequantise"
        ) from None


def _deinterleaved(weight: Floats, head: int, span: int) -> Floats:
    order = np.r_[0:span:2, 1:span:2, span:head]
    return weight.reshape(-1, head, *weight.shape[1:])[:, order].reshape(weight.shape)


def _layer_list(text: str) -> set[int]:
    layers: set[int] = set()
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise argparse.ArgumentTypeError(f"is {text}, expected a list such as 0,3-5")
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return layers


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="step5-gguf-overlay",
        description=__doc__,
        epilog="example: step5-gguf-overlay mini-q4_k.gguf --model mini --out overlay",
    )
    add = parser.add_argument
    add("files", nargs="+", metavar="GGUF", help="the file, or each part of a split one")
    add("--model", required=True, metavar="DIR", help="the checkpoint folder, or its config.json")
    add("--out", required=True, metavar="DIR", help="the overlay to write")
    add("--map", metavar="FILE", help="rules beyond, or in place of, llama.cpp's names")
    add("--layers", type=_layer_list, metavar="LIST", help="only these layers, such as 0,3-5")
    given = parser.parse_args(argv)
    try:
        count = convert(
            given.files, given.model, given.out, name_map=given.map, layers=given.layers
        )
    except ModuleNotFoundError as error:
        print(f"{parser.prog}: {error}; run `pip install gguf`", file=sys.stderr)
        return 3
    except (ValueError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        machine_failed = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ENOMEM)
        return 3 if getattr(error, "errno", None) in machine_failed else 2
    print(f"{given.out}: {count} tensors")
    return 0


if __name__ == "__main__":
    sys.exit(main())
