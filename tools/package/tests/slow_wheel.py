"""A newcomer's way: pip install from git, and then the tutorial. It fetches PyTorch."""

import subprocess
import sys

import manual
from support import ROOT


def test_the_tutorial_runs_on_what_pip_installs(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    command, folder = tmp_path / "venv/bin/step5", tmp_path / "empty"
    folder.mkdir()
    install, *steps = manual.blocks_of(ROOT / "docs/tutorial.md")
    install.commands = [(install.text.replace("/path/to/step5", str(ROOT)), None)]
    for block in install, *steps:
        assert manual.run(block, folder, command, timeout=1800) is None
