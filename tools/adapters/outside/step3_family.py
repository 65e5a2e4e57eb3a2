"""What the adapters for Step-3.x implementations share."""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from step5_port import Job, Unsupported


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("job", help="added by the harness")
    parser.add_argument(
        "--any-length",
        action="store_true",
        help="answer with dense attention where sparse attention is due, as the library would",
    )
    return parser


def read_config(model: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((model / "config.json").read_bytes())
    return config


def refuse_sparse_lengths(job: Job) -> None:
    """Step-3.x has no indexer, and equals Step-5 only while every region is selected."""
    sparse = read_config(job.model)["text_config"]["sparse_config"]
    limit = (sparse["topk"] + 1) * sparse["region_block_size"]
    if any(len(request.tokens) > limit for request in job.requests):
        raise Unsupported(f"no sparse attention: at most {limit} tokens of this model")


@contextmanager
def watching(
    owner: object, name: str, look: Callable[[tuple[Any, ...], Any], None]
) -> Iterator[None]:
    """Shows `look` the arguments and result of each outermost call of a function."""
    original, depth = getattr(owner, name), 0

    def watched(*args: object, **kwargs: object) -> object:
        nonlocal depth
        depth += 1
        result = original(*args, **kwargs)
        depth -= 1
        if depth == 0:
            look(args, result)
        return result

    setattr(owner, name, watched)
    try:
        yield
    finally:
        setattr(owner, name, original)
