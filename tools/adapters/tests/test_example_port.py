"""The example port through `certify`, and the outside ports where they are installed."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
from support import ROOT, Step5


def statuses(step5, folder, *args, status=0):
    done = step5("certify", "--out", folder, "--json", "-", *args, status=status)
    return {area["name"]: area for area in json.loads(done.stdout)["areas"]}


def test_the_example_is_conformant_and_refuses_what_it_lacks(step5, tmp_path):
    port = Path(Step5.program).with_name("example_port")
    areas = statuses(step5, tmp_path, "--areas", "bf16,selection,frame", "--", port, status=1)
    assert areas["bf16"]["verdict"] == "conformant"
    assert "no sparse attention" in areas["selection"]["summary"]
    assert "model jobs only" in areas["frame"]["summary"]


@pytest.mark.parametrize(
    ("library", "adapter"), [("transformers", "transformers_step3p7"), ("mlx_vlm", "mlx_step3p5")]
)
def test_an_outside_port_is_approximate(step5, tmp_path, monkeypatch, library, adapter):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tools/adapters/python"))
    port = sys.executable, "-B", ROOT / f"tools/adapters/outside/{adapter}.py"
    areas = statuses(step5, tmp_path, "--areas", "bf16", "--require", "approximate", "--", *port)
    assert areas["bf16"]["verdict"] == "approximate"
