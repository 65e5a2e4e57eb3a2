"""Certifies stock llama.cpp at the tier `dense`: in each setting, and as llama-server."""

import json
import re
import sys

import llama_server
import pytest
from test_llama_cpp import ADAPTER

pytestmark = pytest.mark.skipif(not ADAPTER.exists(), reason="llama.cpp is not installed")


@pytest.mark.parametrize("flash_attention", ["on", "off"])
@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.parametrize("weights", ["BF16", "Q8_0", "Q4_K_M"])
def test_it_is_conformant(step5, tmp_path, weights, cache, flash_attention):
    options = "--profile", "llama.cpp", "--tier", "dense", "--out", tmp_path
    settings = "--weights", weights, "--cache", cache, "--flash-attention", flash_attention
    summary = step5("certify", *options, "--", ADAPTER, *settings).stdout.splitlines()[-1]
    assert summary.startswith("PASS: conformant")


@pytest.fixture
def certify_server(step5, tmp_path):
    cache = ADAPTER.with_name("CMakeCache.txt").read_text()
    server = re.search("^STEP5_LLAMA:PATH=(.*)", cache, re.M)[1] + "/bin/llama-server"
    command = sys.executable, "-B", llama_server.__file__, ADAPTER, server, "{model}", "{port}"

    def run(*mistake):
        options = "--server", "--profile", "llama.cpp", "--fail-fast", "--out", tmp_path
        step5("certify", *options, "--", *command, *mistake, status=len(mistake))
        return json.loads((tmp_path / "certificate.json").read_text())

    return run


def test_its_server_is_conformant(certify_server):
    found = certify_server()
    assert (found["verdict"], found["tier"], found["long_contexts"]) == (
        "conformant",
        "dense",
        "refused",
    )


@pytest.mark.parametrize(
    ("mistake", "found"),
    [
        ("window-plus-one", "window-off-by-one"),
        ("window-minus-one", "the window is 23"),
        ("rope-over-96", "rope-half-span"),
        ("theta", "the RoPE theta is 5"),
        ("routed-scale", "contributes 0.83"),
        ("no-clamp", "swiglu-no-clamp"),
        ("norm-without-one", "norm-plain-scale"),
        ("zeroed-bias", "router-bias-ignored"),
        ("gate-and-up-exchanged", "swiglu-swapped"),
    ],
)
def test_a_mistake_behind_its_server_is_named_or_measured(certify_server, mistake, found):
    cases = [case for area in certify_server(mistake)["areas"] for case in area["cases"]]
    (failed,) = (case for case in cases if case["status"] == "failed")
    assert failed["verdict"] == "wrong"
    assert found in failed["evidence"]
