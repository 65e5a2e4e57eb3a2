"""The port's side of the protocol that `step5 certify` and `step5 bisect` speak."""

import itertools
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .files import PathLike, load_image, whole_file
from .trace import Positions, Trace, stage_lag


class Unsupported(Exception):
    """Raise it to decline a job, which is then neither passed nor failed."""


@dataclass(frozen=True)
class Prefix:
    """The first `tokens` of a request are a prefix-cache hit on the request numbered `of`."""

    of: int
    tokens: int


@dataclass(frozen=True)
class Feed:
    """One request's share of a pass. `rejected` follow `tokens`, and are then rolled back."""

    sequence: int
    position: int
    tokens: list[int]
    rejected: list[int]


@dataclass(frozen=True)
class Request:
    """One sequence of a job that runs the model, or the tile of a `vision` job."""

    tokens: list[int]
    prefill: int
    taps: frozenset[str]
    rows: list[int] | None
    whole: frozenset[str]
    last_layer: int | None
    out: Path
    prefix: Prefix | None = None
    region: int = 8
    image_file: Path | None = None

    def image(self) -> NDArray[np.float32]:
        """The tile's pixels, or the rows that replace the placeholders among `tokens`."""
        if self.image_file is None:
            raise ValueError("the job has no image, expected one of the kind images or vision")
        return load_image(self.image_file)[1]

    def steps(self, chunk: int | None = None) -> Iterator[list[int]]:
        """The ids of each forward pass: the prefill, in chunks if asked, then one at a time."""
        prefill = min(self.prefill, len(self.tokens))
        starts = [*range(0, prefill, chunk or prefill or 1), *range(prefill, len(self.tokens) + 1)]
        for start, end in itertools.pairwise(starts):
            yield self.tokens[start:end]

    def trace(self) -> Trace:
        """A trace that keeps only what was asked for. It holds any prefix or image already."""
        trace = Trace(wanted=self.wanted, region=self.region)
        if self.prefix:
            trace.skip(self.tokens[: self.prefix.tokens])
        if self.image_file:
            trace.add(*load_image(self.image_file))
        return trace

    def wanted(self, tap: str, positions: Positions) -> NDArray[np.bool_]:
        tap = tap.replace("region_ids", "regions")
        if tap not in self.taps:
            return np.zeros(len(positions), bool)
        if tap.split(".")[-1] == "logits":
            return np.isin(positions, len(self.tokens) - 1 - stage_lag(tap))
        if self.rows is None or tap in self.whole or tap.endswith("summaries"):
            return np.ones(len(positions), bool)
        return np.isin(positions, self.rows)


@dataclass(frozen=True)
class Job:
    fields: Mapping[str, Any]
    """The job file, as docs/protocol.md describes it."""
    not_honoured: list[str] = field(default_factory=list)
    """Append each way in which the port departs from a schedule, such as "prefix"."""

    @property
    def model(self) -> Path:
        return Path(self.fields["model"])

    @property
    def experts(self) -> str:
        return str(self.fields["experts"])

    @property
    def requests(self) -> list[Request]:
        """Several for a `batch` or a `schedule`, and otherwise one."""
        region = Request.region
        if "steps" in self.fields:
            config = json.loads((self.model / "config.json").read_bytes())
            sparse = config.get("text_config", config).get("sparse_config") or {}
            region = sparse.get("region_block_size", region)
        return [
            Request(
                tokens=each.get("tokens", []),
                prefill=each.get("prefill", len(each.get("tokens", []))),
                taps=frozenset(each["taps"]),
                rows=each.get("rows"),
                whole=frozenset(each.get("whole") or ()),
                last_layer=each.get("last_layer"),
                out=Path(each["out"]),
                prefix=Prefix(hit["of"], hit["tokens"]) if (hit := each.get("prefix")) else None,
                region=region,
                image_file=Path(each["image"]) if "image" in each else None,
            )
            for each in self.fields.get("sequences", [self.fields])
        ]

    def steps(self) -> Iterator[list[Feed]]:
        """The passes of a `schedule`."""
        requests = self.requests
        positions = [request.prefix.tokens if request.prefix else 0 for request in requests]
        for step in self.fields["steps"]:
            feeds = []
            for each in step:
                index, start = each["sequence"], positions[each["sequence"]]
                positions[index] += each["tokens"]
                tokens = requests[index].tokens[start : positions[index]]
                feeds.append(Feed(index, start, tokens, each.get("rejected") or []))
            yield feeds

    def answer_cases(self, answer: Callable[[dict[str, Any]], Mapping[str, object]]) -> None:
        """Does the job of a text suite, case by case."""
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
        if job.not_honoured:
            reply["not_honoured"] = job.not_honoured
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
