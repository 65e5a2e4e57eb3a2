"""Collects a run's taps, step by step, and writes them as a trace."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .files import PathLike, save_tensors
from .values import Values, integers_of, values_of

Positions = NDArray[np.int64]

# A row of these is a list for each group, and the lists grow with the sequence.
_LISTS = ("region_scores", "region_ids")
# Engines often compute these for the last positions of a step only.
_TRAILING = ("final_norm", "logits")
# What a run reads of an image: a tile for the tower, or the rows that replace placeholders.
_IMAGES = ("pixels", "image_rows")


def stage_lag(tap: str) -> int:
    """How many rows fewer than tokens the tap has: K + 1 in prediction stage K."""
    return int(tap.split(".")[1]) + 1 if tap.startswith("mtp.") else 0


class Trace:
    """One sequence. Call `feed` before each prefill chunk or decode step, then `add` for each tap.

    `wanted(tap, positions)` may say which rows to keep, with a boolean for each.
    `region` is the model's `region_block_size`.
    """

    def __init__(
        self,
        tokens: object = (),
        *,
        wanted: Callable[[str, Positions], NDArray[np.bool_]] | None = None,
        region: int = 8,
    ) -> None:
        self._wanted = wanted
        self._region = region
        self._cached = 0
        self._tokens: list[int] = []
        self._image: dict[str, Values] = {}
        self._regions: dict[str, int] = {}
        self._pieces: dict[str, list[tuple[Positions, Values]]] = {}
        self.feed(tokens)

    def feed(self, tokens: object, rejected: int = 0) -> None:
        """Appends input ids. The taps that follow are at their positions.

        `rejected` drafts follow them in the pass. Their rows are dropped.
        """
        ids = integers_of("tokens", tokens)
        if ids.squeeze().ndim > 1:
            raise ValueError(f"tokens has shape {ids.shape}, expected one sequence")
        self._step = np.arange(ids.size + rejected, dtype=np.int64) + len(self._tokens)
        self._tokens += ids.reshape(-1).tolist()
        self._has_drafts = rejected > 0

    def skip(self, tokens: object) -> None:
        """Starts with ids that are a prefix-cache hit, and so get no rows."""
        self.feed(tokens)
        self._cached = len(self._tokens)

    def add(self, tap: str, values: object, positions: object = None) -> None:
        """Copies a NumPy array or a PyTorch tensor, in its own type. Rows come first.

        Without `positions` the rows are those of the last `feed`; for `logits` and `final_norm` its
        last ones, and for `summaries` the next regions. A prediction stage has the rows that those
        tokens complete, and a tap of the tower all of its rows. `pixels` and `image_rows` are
        inputs, and are kept whole.
        """
        if tap == "tokens":
            return self.feed(values)
        source = values_of(tap, values)
        if tap in _IMAGES:
            self._image = {tap: Values(source.type, source.array.copy())}
            return None
        if positions is None:
            at = self._implied_positions(tap, source.array.shape)
        else:
            at = integers_of(f"{tap}.positions", positions).reshape(-1)
        rows = _as_rows(tap, source.array, len(at))
        keep = self._wanted(tap, at) if self._wanted else np.ones(len(at), bool)
        if self._has_drafts:
            keep = keep & (at < self._rows_so_far(tap))
        if keep.any():
            self._pieces.setdefault(tap, []).append((at[keep], Values(source.type, rows[keep])))
        return None

    def save(self, path: PathLike) -> None:
        tensors = dict(self._image)
        if self._tokens:
            tensors["tokens"] = Values("I64", np.array(self._tokens, np.int64))
        elif "pixels" not in tensors:
            raise ValueError(f"{path}: the trace has no tokens, expected a call of feed()")
        for tap, pieces in self._pieces.items():
            positions = np.concatenate([at for at, _ in pieces])
            distinct, counts = np.unique(positions, return_counts=True)
            if counts.max() > 1:
                raise ValueError(f"{tap} was added twice at position {distinct[counts > 1][0]}")
            tensors[tap] = _joined(tap, [values for _, values in pieces])
            tensors[f"{tap}.positions"] = Values("I64", positions)
        save_tensors(path, tensors)

    def _rows_so_far(self, tap: str) -> int:
        region = self._region if tap.endswith("summaries") else 1
        return len(self._tokens) // region - stage_lag(tap)

    def _implied_positions(self, tap: str, shape: tuple[int, ...]) -> Positions:
        rows = math.prod(shape[:-1])
        if tap.startswith("vision."):
            return np.arange(shape[1] if len(shape) > 2 and shape[0] == 1 else shape[0])
        if tap.endswith("summaries"):
            first = self._regions.get(tap, self._cached // self._region)
            self._regions[tap] = self._rows_so_far(tap) if self._has_drafts else first + rows
            return np.arange(first, first + rows, dtype=np.int64)
        if len(self._step) == 0:
            raise ValueError(f"{tap} has no positions, expected a call of feed() before it")
        step = self._step[self._step >= stage_lag(tap)] - stage_lag(tap)
        if tap.split(".")[-1] in _TRAILING and len(shape) > 0 and 0 < rows < len(step):
            return step[-rows:]
        return step


class PaddedBatch:
    """Hands the rows of [batch, step, …] tensors to one trace for each sequence."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self._traces = traces
        self._real = np.zeros((len(traces), 0), bool)

    def feed(self, tokens: object, mask: object) -> None:
        """Both are [batch, step]. `mask` is an integer 0 at padding."""
        ids, self._real = integers_of("tokens", tokens), integers_of("mask", mask) != 0
        if ids.ndim != 2 or ids.shape != self._real.shape or len(ids) != len(self._traces):
            raise ValueError(
                f"tokens and mask have shapes {ids.shape} and {self._real.shape}, "
                f"expected ({len(self._traces)}, step) twice"
            )
        for trace, row, real in zip(self._traces, ids, self._real, strict=True):
            trace.feed(row[real])

    def add(self, tap: str, values: object) -> None:
        """Batch and step may be one axis. `logits` and `final_norm` may hold the last columns."""
        source = values_of(tap, values)
        array, (batch, step) = source.array, self._real.shape
        if tap in _TRAILING:
            step = math.prod(array.shape[:-1]) // batch
        if array.shape[:2] == (batch, step):
            array = array.reshape(batch * step, *array.shape[2:])
        rows = _as_rows(tap, array, batch * step)
        for index, trace in enumerate(self._traces):
            real = self._real[index, -step:]
            if real.any():
                trace.add(tap, Values(source.type, rows[index * step : (index + 1) * step][real]))


def _as_rows(tap: str, array: NDArray[Any], rows: int) -> NDArray[Any]:
    axes = [length for length in array.shape if length != 1]
    if rows != 1 and axes[:1] != [rows]:
        raise ValueError(f"{tap} has shape {array.shape}, expected its {rows} rows first")
    if not tap.endswith(_LISTS):
        return array.reshape(rows, array.size // max(rows, 1))
    return array.reshape(rows, math.prod(array.shape[:-1]) // max(rows, 1), array.shape[-1])


def _joined(tap: str, pieces: list[Values]) -> Values:
    layouts = {(piece.type, piece.array.shape[1]) for piece in pieces}
    if len(layouts) > 1:
        found = " and ".join(f"{width} × {stored}" for stored, width in sorted(layouts))
        raise ValueError(f"{tap} has rows of {found}, expected one type and width")
    arrays = [piece.array for piece in pieces]
    if tap.endswith(_LISTS):
        longest = max(array.shape[2] for array in arrays)
        padding = np.array(0 if pieces[0].is_float else -1).astype(arrays[0].dtype)
        arrays = [
            np.pad(array, ((0, 0), (0, 0), (0, longest - array.shape[2])), constant_values=padding)
            for array in arrays
        ]
    return Values(pieces[0].type, np.concatenate(arrays))
