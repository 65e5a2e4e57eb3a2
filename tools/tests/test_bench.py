"""The benchmark's choices and reports. No speed is asserted."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def test_the_table_and_the_json_agree(step5, tmp_path):
    path = tmp_path / "bench.json"
    table = step5("bench", "--only", "model,conversion", "--json", path, env=NO_GPU).stdout
    sections = json.loads(path.read_text())["sections"]
    assert list(sections) == ["conversion", "model"]

    _, *rows, last = table.splitlines()
    assert last == f"cuda: skipped, {sections['model']['skipped']}"
    assert sections["conversion"]["skipped"] is None
    assert rows
    for row, line in zip(rows, sections["conversion"]["lines"], strict=True):
        ours, peers, floor, *_ = row.removeprefix(line["work"]).split()
        assert float(ours) == pytest.approx(line["ours"], rel=0.01)
        assert float(peers) == pytest.approx(line["peers"], rel=0.01)
        assert (floor, line["floor"], line["met"]) == ("-", None, None)
        assert line["speed"] == pytest.approx(line["ours"] / line["peers"])


def test_without_a_gpu_its_sections_are_skipped(step5):
    results = json.loads(step5("bench", "--only", "indexer", "--json", "-", env=NO_GPU).stdout)
    assert results["device"] is None
    assert results["sections"]["indexer"]["skipped"]
    assert results["sections"]["indexer"]["lines"] == []


def test_bad_requests_are_refused_before_anything_runs(step5, tmp_path):
    assert '"gpu", expected some of cpu, ' in step5.refusal("bench", "--only", "cpu,gpu")
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text("{}")
    assert "tokenizer.json" in step5.refusal("bench", "--tokenizer", tokenizer, "--json", tokenizer)
    assert tokenizer.read_text() == "{}"


def test_the_torch_peer_says_why_it_is_skipped():
    script = ROOT / "tools" / "peers" / "torch_kernels.py"
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=NO_GPU, check=False
    )
    assert done.returncode == 77
    assert done.stdout.startswith("skipped: ")
