"""Finds the step5 command: the one that came in this package's wheel, or else the one on PATH."""

import os
import shutil
import signal
import sys
from pathlib import Path

BUNDLED = Path(__file__).parent / "installed" / "bin" / "step5"


def find_command() -> Path:
    if BUNDLED.is_file():
        return BUNDLED
    if found := shutil.which("step5"):
        return Path(found)
    raise FileNotFoundError("the step5 command is not on PATH; install it, or pass command=")


def main() -> None:
    """The wheel's `step5`."""
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(BUNDLED, ["step5", *sys.argv[1:]])
