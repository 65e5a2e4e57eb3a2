"""Files that appear whole or not at all."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from .values import Values

PathLike = str | os.PathLike[str]


def scratch_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.partial")


@contextmanager
def whole_file(path: PathLike) -> Iterator[BinaryIO]:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path}: its folder does not exist")
    scratch = scratch_beside(target)
    try:
        with scratch.open("xb") as file:
            yield file
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def save_tensors(path: PathLike, tensors: Mapping[str, Values]) -> None:
    """Writes a safetensors file. The widest types go first, which keeps every tensor aligned."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].array.itemsize)
    header: dict[str, object] = {"__metadata__": {"writer": "step5_port"}}
    offset = 0
    for name, values in ordered:
        end = offset + values.array.nbytes
        header[name] = {
            "dtype": values.type,
            "shape": values.array.shape,
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with whole_file(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, values in ordered:
            little_endian = values.array.dtype.newbyteorder("<")
            file.write(np.ascontiguousarray(values.array, little_endian).reshape(-1).data)


def load_image(path: PathLike) -> tuple[str, NDArray[np.float32]]:
    """The name and values of the one F32 tensor in a job's `image`."""
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    (name,) = header.keys() - {"__metadata__"}
    return name, np.frombuffer(data, "<f4", offset=start).reshape(header[name]["shape"]).copy()
