"""`certify --server`, on a NumPy server. slow_server.py tries every fault."""

# ruff: noqa: F811

import re
from pathlib import Path

import pytest
from numpy_server import COMMAND
from test_certify import certify  # noqa: F401

ONE_AREA = "--server", "--areas", "dense-mlp"


@pytest.mark.parametrize("manner", [("--form", "keyed"), ("--manner", "loads")])
def test_a_correct_server_passes(certify, manner):
    certificate, areas = certify((*COMMAND, *manner), *ONE_AREA)
    assert (certificate["subject"], certificate["verdict"]) == ("server", "conformant")
    assert [case["name"] for case in areas["dense-mlp"]["cases"]] == ["growing", "decode"]
    assert "norm-eps" not in str(certificate["coverage"]["not_ruled_out"])


def test_a_fault_is_named(certify):
    options = "--server", "--areas", "attention", "--fail-fast"
    _, areas = certify((*COMMAND, "--fault", "window-off-by-one"), *options, status=1)
    first = areas["attention"]["cases"][0]["first"]
    assert (first["tap"], first["cause"]) == ("logits", "window-off-by-one")


@pytest.mark.parametrize(
    ("area", "fault", "part", "factor"),
    [
        ("dense-mlp", 'dense-factor {"factor": 0.98}', "MLP", 0.98),
        ("experts", 'routed-factor {"factor": 0.83}', "routed sum", 0.83),
        ("router", 'expert-factor {"factor": 0.8, "expert": 5}', "expert 5", 0.8),
        ("attention", 'head-factor {"factor": 0, "head": 3}', "head 3", 0),
    ],
)
def test_a_factor_is_measured(certify, area, fault, part, factor):
    options = "--server", "--areas", area, "--fail-fast"
    _, areas = certify((*COMMAND, "--fault", fault), *options, status=1)
    evidence = areas[area]["cases"][0]["evidence"]
    assert "the measured factor leaves no more than noise" in evidence
    found = re.search(rf"{part} contributes (\S+)", evidence)
    assert float(found[1]) == pytest.approx(factor, abs=0.005)


def test_decode_is_listed_as_not_exercised_if_the_server_gives_one_token(certify):
    certificate, _ = certify((*COMMAND, "--manner", "one-token"), *ONE_AREA)
    assert "dense-mlp/decode" in str(certificate["coverage"]["not_exercised"])


@pytest.mark.parametrize(
    ("manner", "label", "detail"),
    [
        ("never-starts", "timeout", "did not answer on 127.0.0.1:"),
        ("hangs", "timeout", "did not answer on 127.0.0.1:"),
        ("exits", "crash", "exited with status 1 before it answered"),
        ("dies", "crash", "exited with status 7 during a request"),
        ("error", "failed", "status 500: an illegal memory access"),
        ("refuses", "failed", "status 400: the prompt is too long"),
        ("too-few", "garbage", "has 20 log-probabilities for a token, expected all 512"),
        ("garbage", "garbage", "the server's reply"),
        ("nan", None, "wrong at logits"),
    ],
)
def test_a_bad_server_fails_and_leaves_nothing_behind(certify, tmp_path, manner, label, detail):
    server = *COMMAND, "--manner", manner, "--daemon", tmp_path / "pids"
    limit = ("--timeout", 4) if label == "timeout" else ("--fail-fast",)
    certificate, areas = certify(server, "--server", *limit, status=1)
    case = areas["dense-mlp"]["cases"][0]
    assert (case["failure"], certificate["tier"]) == (label, "none")
    assert detail in case["detail"]
    for pid in (tmp_path / "pids").read_text().split():
        assert not Path(f"/proc/{pid}").exists()


def test_the_command_must_say_where_the_model_and_the_port_go(step5, tmp_path):
    complaint = step5.refusal("certify", "--server", "--out", tmp_path, "--", *COMMAND[:-1])
    assert "has no {port}" in complaint
