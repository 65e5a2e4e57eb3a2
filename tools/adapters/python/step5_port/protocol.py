"""The port's side of the protocol that `step5 certify` and `step5 bisect` speak."""

import itertools
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .files import PathLike, whole_file
from .trace import Positions, Trace


class Unsupported(Exception):
    """Raise it to decline a job, which is then neither passed nor failed."""


@dataclass(frozen=True)
class Request:
    """One sequence of a `model` or `batch` job."""

    tokens: list[int]
    prefill: int
    taps: frozenset[str]
    rows: list[int] | None
    whole: frozenset[str]
    last_layer: int | None
    out: Path

    def steps(self, chunk: int | None = None) -> Iterator[list[int]]:
        """The ids of each forward pass: the prefill, in chunks if asked, then one at a time."""
        prefill = min(self.prefill, len(self.tokens))
        starts = [*range(0, prefill, chunk or prefill or 1), *range(prefill, len(self.tokens) + 1)]
        for start, end in itertools.pairwise(starts):
            yield self.tokens[start:end]

    def trace(self) -> Trace:
        """An empty trace that keeps only what was asked for."""
        return Trace(wanted=self.wanted)

    def wanted(self, tap: str, positions: Positions) -> NDArray[np.bool_]:
        tap = tap.replace("region_ids", "regions")
        if tap not in self.taps:
            return np.zeros(len(positions), bool)
        if tap == "logits":
            return np.isin(positions, len(self.tokens) - 1)
        if self.rows is None or tap in self.whole or tap.endswith("summaries"):
            return np.ones(len(positions), bool)
        return np.isin(positions, self.rows)


@dataclass(frozen=True)
class Job:
    fields: Mapping[str, Any]
    """The job file, as docs/protocol.md describes it."""

    @property
    def model(self) -> Path:
        return Path(self.fields["model"])

    @property
    def experts(self) -> str:
        return str(self.fields["experts"])

    @property
    def requests(self) -> list[Request]:
        """One for a `model` job, and several for a `batch`."""
        return [
            Request(
                tokens=each["tokens"],
                prefill=each["prefill"],
                taps=frozenset(each["taps"]),
                rows=each.get("rows"),
                whole=frozenset(each.get("whole") or ()),
                last_layer=each.get("last_layer"),
                out=Path(each["out"]),
            )
            for each in self.fields.get("sequences", [self.fields])
        ]

    def answer_cases(self, answer: Callable[[dict[str, Any]], Mapping[str, object]]) -> None:
        """Does a `tokenize`, `frame` or `parse` job, case by case."""
        with open(self.fields["cases"], "rb") as cases, whole_file(self.fields["out"]) as out:
            for line in filter(bytes.strip, cases):
                out.write(json.dumps(answer(json.loads(line))).encode() + b"\n")


Handler = Callable[[Job], PathLike | None]


def serve(
    handlers: Mapping[str, Handler],
    *,
    versions: Mapping[str, str] | None = None,
    argv: Sequence[str] | None = None,
) -> None:
    """Answers the job that the last argument names, then those that arrive on standard input.

    `handlers` has a function for each kind of job that the port can do. It writes the job's `out`,
    and may return the path of the Overlay that it ran on. An exception fails the job.
    """
    arguments = sys.argv[1:] if argv is None else argv
    if not arguments or not Path(arguments[-1]).is_file():
        print(
            f"{sys.argv[0]}: expected a job file; run it as `step5 certify -- COMMAND`",
            file=sys.stderr,
        )
        raise SystemExit(2)
    later = (line.rstrip("\n") for line in sys.stdin if line.strip())
    for path in itertools.chain([arguments[-1]], later):
        job = Job(json.loads(Path(path).read_bytes()))
        reply = {"id": job.fields["id"], "more": True, "versions": dict(versions or {})}
        reply |= _outcome(job, handlers)
        sys.stdout.flush()  # the log must be complete when the reply appears
        with whole_file(job.fields["reply"]) as file:
            file.write(json.dumps(reply).encode())


def _outcome(job: Job, handlers: Mapping[str, Handler]) -> dict[str, str]:
    try:
        if job.fields["version"] != 1:
            raise Unsupported(f"job version {job.fields['version']}")
        if job.fields["kind"] not in handlers:
            raise Unsupported(f"no {job.fields['kind']} jobs")
        weights = handlers[job.fields["kind"]](job)
    except Unsupported as refusal:
        return {"status": "unsupported", "reason": str(refusal)}
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "reason": f"{type(error).__name__}: {error}"}
    return {"status": "done"} | ({"weights": str(Path(weights).resolve())} if weights else {})
