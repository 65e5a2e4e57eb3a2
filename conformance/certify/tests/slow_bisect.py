"""`bisect` on every catalogued fault, and on local faults of an independent port."""

# ruff: noqa: F811

import json
import re
import tempfile

import pytest
from protocol_port import COMMAND, FAULTS
from support import ROOT, Step5
from test_bisect import bisect, recheck  # noqa: F401

USUAL_TAPS = dict(
    re.findall(
        r"^\| `([a-z0-9-]+)` \| (?:wrong|approximate) \| `(\w+)`",
        (ROOT / "docs/faults.md").read_text(),
        re.M,
    )
)


def catalogue():
    """A certificate without a run of the model has ruled out no fault. `mini` is text alone."""
    step5 = Step5()
    with tempfile.TemporaryDirectory() as folder:
        options = ("--areas", "frame", "--out", folder, "--json", "-")
        certificate = json.loads(step5("certify", *options, "--", step5.program, "serve").stdout)
    faults = [entry["fault"] for entry in certificate["coverage"]["not_ruled_out"]]
    return [fault for fault in faults if not fault.startswith(("mtp-", "vision-"))]


@pytest.fixture
def bisected(mini_folder):
    return mini_folder


@pytest.fixture(scope="session")
def nvfp4_folder(step5, mini_folder):
    step5("convert", "--model", mini_folder, "--out", mini_folder.with_name("nvfp4"))
    return mini_folder.with_name("nvfp4")


def show(fault, result):
    prompt = result["prompt"]
    print(
        f"\n{fault}: {result['first']['tap']} in {result['runs_to_locate']} runs;",
        f"{len(prompt['tokens'])} tokens after {len(result['runs'])};",
        f"shortest: {prompt['shortest']}",
    )


@pytest.mark.parametrize("fault", catalogue())
def test_a_catalogued_fault(step5, bisect, nvfp4_folder, fault):
    if fault == "nvfp4-gate-scale-for-up":
        pytest.skip("the converter gives gate and up one global scale")
    model = {"model": nvfp4_folder} if fault.startswith("nvfp4") else {}
    result = bisect((step5.program, "serve", "--fault", fault), **model)
    show(fault, result)
    first = result["first"]
    assert result["outcome"] == "op"
    assert first["tap"].endswith(USUAL_TAPS.get(fault, ""))
    assert fault in first["causes"]
    assert result["runs_to_locate"] <= 4
    assert recheck(step5, result)["first"]["tap"] == first["tap"]


@pytest.mark.parametrize(
    ("fault", "tokens"),
    [
        ("one-element", 34),
        ("one-expert", None),
        ("stale-cache-row", 51),
        ("decode-only", 85),
        ("past-a-length", 61),
        ("nan", 10),
    ],
)
def test_a_local_fault(step5, bisect, fault, tokens):
    result = bisect((*COMMAND, "--fault", fault))
    show(fault, result)
    assert (result["outcome"], result["first"]["tap"]) == ("op", FAULTS[fault][0])
    assert result["runs_to_locate"] <= 4
    assert result["prompt"]["shortest"]
    assert len(result["prompt"]["tokens"]) == (tokens or result["first"]["position"] + 1)
    assert recheck(step5, result)["first"]["tap"] == FAULTS[fault][0]


def test_a_correct_port_passes_in_every_layer(bisect):
    result = bisect(COMMAND, status=0)
    assert (result["tapped_layers"], result["bypassed"]) == (list(range(8)), None)


def test_other_bits_are_found_when_exact_is_required(step5, bisect):
    result = bisect(COMMAND, "--require", "exact", "--random-tokens", 30)
    assert (result["outcome"], result["first"]["verdict"]) == ("op", "conformant")
    assert recheck(step5, result)["verdict"] == "conformant"


def test_unrepeatable_bits_are_not_taken_for_fusion(bisect):
    result = bisect((*COMMAND, "--fault", "unrepeatable"), "--random-tokens", 16, status=0)
    assert result["bypassed"] is None
    assert "does not repeat its bits" in result["notes"][0]


def test_a_profile_and_own_weights_are_honoured(bisect):
    command = (*COMMAND, "--quantised")
    profile = ROOT / "conformance/tests/quantised.profile.json"
    bisect(command, "--random-tokens", 16, "--profile", profile, status=0)
    assert "--weights" in bisect(command, "--random-tokens", 16)["reproducer"]["command"]
