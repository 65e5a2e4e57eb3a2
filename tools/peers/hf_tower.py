"""Times transformers' Step-3.7 vision tower in BF16, at the release's size, for `step5 bench`.

As on our side, the time runs from pixels on the host to image rows on the host.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

SKIPPED = 77
PIXELS = 728
HIDDEN = 4096
REPEATS = 9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result here")
    arguments = parser.parse_args()
    try:
        import torch
        import transformers
    except ImportError as error:
        print(f"--python has no {error.name}")
        return SKIPPED
    if not torch.cuda.is_available():
        print("PyTorch sees no GPU")
        return SKIPPED

    config = transformers.Step3p7VisionConfig(attn_implementation="sdpa")
    with torch.device("cuda"):
        tower = transformers.Step3p7VisionModel(config).to(torch.bfloat16).eval()
        projector = torch.nn.Linear(4 * config.hidden_size, HIDDEN, False, dtype=torch.bfloat16)
    pixels = torch.randn(1, 3, PIXELS, PIXELS)
    seconds = []
    with torch.inference_mode():
        for _ in range(2 * REPEATS):
            start = time.perf_counter()
            projector(tower(pixels.cuda()).last_hidden_state).cpu()
            seconds.append(time.perf_counter() - start)

    microseconds = 1e6 * statistics.median(seconds[REPEATS:])
    peer = f"transformers {transformers.__version__}, BF16, SDPA"
    print(f"tower {microseconds:.0f} us  {peer}")
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"tower": {"microseconds": microseconds, "peer": peer}})
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
