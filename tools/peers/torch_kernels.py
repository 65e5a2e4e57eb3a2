#!/usr/bin/env python3
"""Times the PyTorch kernels that `step5 bench` shows beside its own.

The method is the same: the median of nine runs on a cold cache, by the device's clock.
Exits with status 77 without PyTorch or a GPU.
"""

import argparse
import json
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

SKIPPED = 77
REPEATS = 9

try:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention
except ImportError as error:
    print(f"skipped: {error}")
    sys.exit(SKIPPED)

# The microseconds that one way of doing the work takes, and its name.
Way = tuple[float, str]


def microseconds(enqueue: Callable[[], object]) -> float:
    # Reading this empties the cache, and keeps the device busy while the work is being queued.
    swept = torch.zeros(1 << 29, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    enqueue()
    times: list[float] = []
    for _ in range(REPEATS):
        swept.sum()
        start.record()
        enqueue()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return statistics.median(times)


def topk(rows: int) -> Iterator[Way]:
    scores = torch.randn(rows, 131072, device="cuda")
    yield microseconds(partial(torch.topk, scores, 512, sorted=False)), "torch.topk alone"


def attention() -> Iterator[Way]:
    """Every back end, with the keys of a group shared and with a copy for each head."""
    heads, groups, tokens, size = 64, 4, 4096, 192
    q, k, v = (
        torch.randn(1, count, tokens, size, device="cuda", dtype=torch.bfloat16)
        for count in (heads, groups, groups)
    )
    copied = [x.repeat_interleave(heads // groups, dim=1) for x in (k, v)]
    causal = partial(scaled_dot_product_attention, q, is_causal=True)
    for name, backend in {
        "cuDNN": SDPBackend.CUDNN_ATTENTION,
        "flash": SDPBackend.FLASH_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
    }.items():
        for attend in (partial(causal, k, v, enable_gqa=True), partial(causal, *copied)):
            with sdpa_kernel(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    attend()
                except RuntimeError:  # this back end does not take these shapes
                    continue
                yield microseconds(attend), f"PyTorch attention, {name}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("skipped: PyTorch sees no GPU")
        return SKIPPED

    torch.manual_seed(1)
    results = {}
    for work, ways in {
        "topk-4": topk(4),
        "topk-4096": topk(4096),
        "attention": attention(),
    }.items():
        time, peer = min(ways)
        results[work] = {"microseconds": time, "peer": peer}
        print(f"{work:<12}{time:>10.1f} us  {peer}")
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    if arguments.json:
        arguments.json.write_text(json.dumps(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
