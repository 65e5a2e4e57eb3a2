#!/usr/bin/env python3
"""Times the Step-5 kernels of vLLM and SGLang, for the lines of `step5 bench` that show them.

A time is the sum of the engine's own kernels on a cold cache, by PyTorch's profiler. It leaves out
the gaps between them and all that PyTorch does. For the indexer it is that of the scores alone,
since both engines' selectors must be compiled. An engine that is missing or fails is skipped.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

from torch_kernels import REPEATS, SKIPPED  # first, as it exits without PyTorch

# isort: split
import torch

sys.path.append(str(Path(__file__).parents[1] / "adapters" / "outside"))

REGION, TOPK, PAGE, GROUPS, CHUNK = 8, 512, 64, 4, 8192
SGLANG_SELECTOR = "sglang.kernels.ops.attention.deep_select"
Work = Callable[[], object]


def kernel_microseconds(work: Work) -> float:
    swept = torch.zeros(1 << 26, device="cuda")
    work()
    times: list[float] = []
    for _ in range(REPEATS):
        swept.sum().item()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            work()
            torch.cuda.synchronize()
        kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        of_torch = ("at::", "at_cuda", "Memcpy", "Memset")
        times.append(sum(e.device_time for e in kernels if not any(x in e.name for x in of_torch)))
    if min(times) == 0:
        raise RuntimeError("the profiler saw no kernel")
    return statistics.median(times)


def drawn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def attention(engine: ModuleType, rows: int, tokens: int) -> Work:
    """Every query lists past regions at random, and then its own."""
    positions = torch.arange(tokens - rows, tokens, device="cuda", dtype=torch.int32)
    own, every = positions[:, None, None] // REGION, tokens // REGION
    numbers = torch.arange(every, device="cuda")
    ranks = torch.rand(rows, GROUPS, every, device="cuda").where(numbers < own, -1)
    best = ranks.where(numbers != own, 2).topk(TOPK + 1)
    ascending = best.indices.where(best.values >= 0, every).sort().values
    inputs = {
        "q": drawn(rows, 64, 192),
        "keys": drawn(tokens, GROUPS, 192),
        "values": drawn(tokens, GROUPS, 192),
        "regions": ascending.where(ascending < every, -1).int(),
        "page_table": torch.arange(tokens // PAGE, device="cuda", dtype=torch.int32),
        "positions": positions,
    }
    return partial(engine.sparse_attention, engine.Case({"page": PAGE}, inputs))


def indexer(engine: ModuleType, rows: int, tokens: int) -> Work:
    """In chunks, as an engine would: one grid cannot hold all rows of a long prefill."""
    summaries = drawn(tokens // REGION, 256).to(torch.float8_e4m3fn)
    cases = []
    for positions in torch.arange(tokens - rows, tokens, device="cuda").int().split(CHUNK):
        inputs = {
            "q": drawn(len(positions), 16, 256),
            "weights": drawn(len(positions), 16).float(),
            "summaries": summaries[: (int(positions[-1]) + 1) // REGION],
            "positions": positions,
        }
        cases.append(engine.Case({"groups": GROUPS, "topk": TOPK}, inputs))
    return lambda: [engine.region_scores(case) for case in cases]


# Each is made for the last so many rows of so many tokens.
WORKS = {
    "attention-prefill": (attention, 32768, 32768),
    "attention-decode": (attention, 1, 32768),
    "indexer-prefill": (indexer, 32768, 32768),
    "indexer-decode": (indexer, 1, 1 << 20),
}


def measure(name: str, work: str) -> dict[str, object]:
    make, rows, tokens = WORKS[work]
    try:
        engine = __import__(f"{name.lower()}_kernels")
        engine.enter_engine()
        __import__("kernel_cases").stand_in(SGLANG_SELECTOR, topk=None)
        time = kernel_microseconds(make(engine, rows, tokens))
    except (Exception, SystemExit) as error:
        return {"skipped": f"{name}: {str(error).strip().partition(chr(10))[0] or repr(error)}"}
    part = "scores, without selection" if make is indexer else "decode kernel"
    return {"microseconds": time, "peer": f"{name}'s {part}"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("skipped: PyTorch sees no GPU")
        return SKIPPED

    torch.manual_seed(1)
    results = {
        f"{name} {work}": measure(name, work) for name in ("vLLM", "SGLang") for work in WORKS
    }
    for work, result in results.items():
        print(work, *result.values())
    if arguments.json:
        arguments.json.write_text(json.dumps(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
