"""The step5 command, used as a person would use it."""

import functools
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import tensor_files

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT / "tools/tests/samples"


def fields(value):
    """Every path of keys, but for the names of files and of the port's parts."""
    if isinstance(value, list):
        return {path for item in value for path in fields(item)}
    if not isinstance(value, dict):
        return set()
    inner = {(k, *path) for k in value if k not in ("xxh3", "port") for path in fields(value[k])}
    return inner | {(key,) for key in value}


class Step5:
    program = os.environ.get("STEP5", str(ROOT / "build" / "step5"))

    def __call__(self, *args, status=0, **options):
        command = [self.program, *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    @classmethod
    @functools.cache
    def subcommands(cls):
        return re.findall(r"^  (\w\S*)", cls()("--help").stdout.partition("Subcommands:")[2], re.M)

    def refusal(self, *args, status=2, **options):
        """The one line that a refused request prints."""
        done = self(*args, status=status, **options)
        assert done.stdout == ""
        assert done.stderr.count("\n") == 1
        return done.stderr

    def check(self, trace, *args, model="synth:mini", status=0):
        done = self("check", "--model", model, trace, "--json", "-", *args, status=status)
        return json.loads(done.stdout)


@pytest.fixture(scope="session")
def step5():
    return Step5()


@pytest.fixture(scope="session")
def mini_folder(step5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "mini model"
    step5("synth", "mini", "--seed", 1, "--out", folder, "--shard-mb", 40)
    return folder


@pytest.fixture(scope="session")
def own_trace(step5, tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "own.safetensors"
    step5("record", "--model", "synth:mini", "--random-tokens", 44, "--prefill", 40, "--out", path)
    return path


@pytest.fixture
def own_taps(own_trace):
    return tensor_files.load(own_trace)


@pytest.fixture
def save(tmp_path):
    def write(tensors, name="port.safetensors"):
        tensor_files.save(tensors, tmp_path / name)
        return tmp_path / name

    return write
