"""The weights that a port really runs on, for `step5 check --weights`."""

import shutil
from pathlib import Path

from .files import PathLike, save_tensors, scratch_beside
from .values import Values, values_of

_SHARDS = "overlay-*.safetensors"


class Overlay:
    """Writes a folder of shards, which appears when the `with` block ends without an error.

    It replaces only an empty folder or an earlier overlay, and holds one shard in memory.
    """

    def __init__(self, folder: PathLike, *, shard_bytes: int = 1 << 30) -> None:
        self._folder = Path(folder).resolve()
        self._scratch = scratch_beside(self._folder)
        self._shard_bytes = shard_bytes
        self._names: set[str] = set()
        self._shard: dict[str, Values] = {}
        self._held_bytes = 0
        self._shard_count = 0

    def __enter__(self) -> "Overlay":
        self._check_replaceable()
        self._scratch.mkdir(parents=True)
        return self

    def add(self, name: str, weight: object) -> None:
        """Copies a dequantised weight, named and shaped as in the checkpoint."""
        if not self._scratch.is_dir():
            raise ValueError(f"{self._folder}: is not open, expected `with Overlay(…) as overlay`")
        values = values_of(name, weight)
        if not values.is_float:
            raise TypeError(f"{name} is {values.type}, expected dequantised floats")
        if name in self._names:
            raise ValueError(f"{name} was added twice")
        if self._held_bytes + values.array.nbytes > self._shard_bytes:
            self._flush()
        self._names.add(name)
        self._shard[name] = Values(values.type, values.array.copy())
        self._held_bytes += values.array.nbytes

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._commit()
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _commit(self) -> None:
        if not self._names:
            raise ValueError(f"{self._folder}: the overlay is empty, expected a weight")
        self._flush()
        self._check_replaceable()
        earlier = scratch_beside(self._folder)
        if self._folder.exists():
            self._folder.rename(earlier)
        self._scratch.rename(self._folder)
        shutil.rmtree(earlier, ignore_errors=True)

    def _flush(self) -> None:
        if self._shard:
            self._shard_count += 1
            name = _SHARDS.replace("*", f"{self._shard_count:05}")
            save_tensors(self._scratch / name, self._shard)
            self._shard, self._held_bytes = {}, 0

    def _check_replaceable(self) -> None:
        for entry in self._folder.iterdir() if self._folder.exists() else ():
            if not entry.match(_SHARDS):
                raise FileExistsError(
                    f"{self._folder}: holds {entry.name}, expected a new folder or an overlay"
                )
