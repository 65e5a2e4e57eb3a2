"""Certifies stock llama.cpp at the tier `dense`, with each type of weights and of cache."""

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
