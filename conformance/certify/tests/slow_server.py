"""`certify --server`, with each catalogued wrong function and with none."""

# ruff: noqa: F811

import pytest
from numpy_faults import CATALOGUED
from numpy_server import COMMAND
from test_certify import certify  # noqa: F401

AREAS = "dense-mlp", "attention", "router", "experts", "fp8", "full-attention", "indexer"
OPTIONS = "--server", "--fail-fast", "--areas", ",".join(AREAS)


@pytest.mark.parametrize("fault", CATALOGUED)
def test_a_wrong_function_is_caught(certify, fault):
    is_of_indexer = fault.startswith(("index", "summary", "score", "regions", "dense"))
    options = (*OPTIONS[:-1], "indexer") if is_of_indexer else OPTIONS
    _, areas = certify((*COMMAND, "--fault", fault), *options, status=1)
    (failed,) = (area for area in areas.values() if area["status"] == "failed")
    print(fault, failed["name"], failed["summary"])
    assert failed["verdict"] == "wrong"


@pytest.mark.parametrize("seed", range(7001, 7051))
def test_a_correct_server_passes(certify, seed):
    certificate, _ = certify((*COMMAND, "--freedoms", seed), *OPTIONS, "--seed", seed)
    assert certificate["verdict"] == "conformant"
