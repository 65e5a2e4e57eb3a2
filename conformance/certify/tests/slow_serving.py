"""The serving areas, on an independent engine with one bug at a time."""

# ruff: noqa: F811

import pytest
from serving_port import BUGS, COMMAND
from test_certify import certify  # noqa: F401

TAPS = {"all": (), "outputs": ("--taps", ".out")}


@pytest.mark.parametrize("taps", TAPS)
def test_without_bugs_it_passes_every_area(certify, taps):
    certificate, _ = certify((*COMMAND, *TAPS[taps]), "--areas", ",".join(set(BUGS.values())))
    assert certificate["verdict"] == "conformant"


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("taps", TAPS)
def test_each_bug_fails_its_area(certify, taps, bug):
    port = *COMMAND, *TAPS[taps], "--bug", bug
    _, areas = certify(port, "--areas", BUGS[bug], "--fail-fast", status=1)
    print(bug, areas[BUGS[bug]]["summary"])
    assert areas[BUGS[bug]]["verdict"] == "wrong"
