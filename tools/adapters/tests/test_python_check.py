"""check() and the assertion for pytest."""

import subprocess
import sys

import pytest
from support import ROOT, SAMPLES

from step5_port import CheckError, Trace, assert_conformant, check

FAULTY = SAMPLES / "faulty-v1.safetensors"


def test_a_trace_in_memory_is_judged(step5, own_taps):
    trace = Trace(own_taps["tokens"])
    trace.add("layers.0.attn_norm", own_taps["layers.0.attn_norm"])
    report = assert_conformant(trace, "synth:mini", command=step5.program)
    assert report and (report.verdict, report.first, report.findings) == ("exact", None, ())
    assert report.fields["tokens"] == len(own_taps["tokens"])


def test_a_failure_is_a_false_report_with_the_commands_finding(step5):
    report = check(FAULTY, "synth:mini", options=["--fail-fast"], command=step5.program)
    expected = step5.check(FAULTY, "--fail-fast", status=1)["first"]
    assert not report
    assert (report.first.tap, report.first.cause) == (expected["tap"], expected["cause"])
    assert str(report).startswith("FAIL: wrong")


def test_unusable_input_is_an_error_and_no_verdict(step5, tmp_path):
    with pytest.raises(CheckError, match="absent.safetensors") as raised:
        check(tmp_path / "absent.safetensors", "synth:mini", command=step5.program)
    assert raised.value.status == 2


def test_pytest_prints_the_diagnosis(step5, tmp_path):
    (tmp_path / "test_engine.py").write_text(
        "from step5_port import assert_conformant\n"
        f"def test_it(): assert_conformant({str(FAULTY)!r}, 'synth:mini')\n"
    )
    places = {
        "PATH": step5.program.rpartition("/")[0],
        "PYTHONPATH": f"{ROOT}/tools/adapters/python",
    }
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pytest"],
        cwd=tmp_path,
        env=places,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "AssertionError: FAIL: wrong" in done.stdout and "  cause    " in done.stdout
