"""`certify` on a few areas. slow_certify.py runs all of them."""

import json
from xml.etree import ElementTree

import pytest
from protocol_port import COMMAND
from support import SAMPLES, fields


@pytest.fixture
def certify(step5, tmp_path):
    def run(command, *options, status=0):
        step5("certify", "--out", tmp_path / "out", *options, "--", *command, status=status)
        certificate = json.loads((tmp_path / "out/certificate.json").read_text())
        return certificate, {area["name"]: area for area in certificate["areas"]}

    return run


def test_the_cpu_back_end_is_exact(step5, certify, tmp_path):
    chosen = ["nvfp4", "batch", "repeatability", "ops", "parse"]
    certificate, areas = certify(
        (step5.program, "serve"), "--require", "exact", "--areas", ",".join(chosen)
    )
    assert [name for name, area in areas.items() if area["verdict"] == "exact"] == chosen
    assert areas["bf16"]["status"] == "not certified"
    assert (certificate["tier"], certificate["long_contexts"]) == ("none", "not tried")
    assert "the same bits as single requests" in areas["batch"]["summary"]
    assert certificate["versions"]["port"]["backend"] == "cpu"
    assert "regions-tie-high" in str(certificate["coverage"]["not_ruled_out"])
    assert "norm-eps" not in str(certificate["coverage"]["not_ruled_out"])
    assert not any((tmp_path / "out/jobs").iterdir())

    # Whatever read a certificate of version 1 can read this one, and the fixture is the same.
    sample = json.loads((SAMPLES / "certificate-v1.json").read_text())
    assert (sample["format"], sample["version"]) == (certificate["format"], certificate["version"])
    assert fields(sample) <= fields(certificate)
    assert sample["fixtures"][0] == certificate["fixtures"][0]


def test_a_stored_job_is_still_served(step5, tmp_path, mini_folder):
    (tmp_path / "mini").symlink_to(mini_folder)
    step5("serve", "--once", SAMPLES / "job-v1.json", cwd=tmp_path)
    reply = json.loads((tmp_path / "reply.json").read_text())
    assert (reply["id"], reply["status"]) == ("01-sample", "done")
    report = step5.check(tmp_path / "trace.safetensors", "--require", "exact")
    rows = {tap["tap"]: tap["rows"] for tap in report["taps"]}
    assert rows == {"layers.0.k_rope": 5, "layers.0.out": 2}

    (tmp_path / "mini").unlink()
    step5("serve", "--once", SAMPLES / "job-v1.json", cwd=tmp_path)
    assert json.loads((tmp_path / "reply.json").read_text())["status"] == "unsupported"


def test_a_fault_in_decode_fails_there(certify, tmp_path):
    command = (*COMMAND, "--fault", "decode-only")
    _, areas = certify(command, "--areas", "decode,frame", "--fail-fast", status=1)
    case = areas["decode"]["cases"][0]
    assert case["first"] == {"tap": "layers.2.attn_gated", "position": 1, "cause": None}
    assert case["detail"].endswith("the same tokens pass as prefill")
    assert (tmp_path / "out" / case["job"] / "check.html").exists()
    assert areas["frame"]["summary"] == "not run: stopped by --fail-fast"
    junit = ElementTree.parse(tmp_path / "out/certificate.xml")
    assert junit.find("*[@name='decode']/testcase/failure").get("type") == "wrong"


def test_too_few_taps_are_no_pass(certify):
    certificate, areas = certify((*COMMAND, "--taps", "embed"), "--areas", "fp8", status=1)
    assert areas["fp8"]["summary"] == "incomplete: the trace lacks layers.0.out"
    assert (areas["fp8"]["status"], certificate["verdict"]) == ("not certified", None)
    assert {"q_proj", "out", "logits"} <= set(certificate["coverage"]["missing_taps"])


def test_an_area_is_not_certified_on_traces_that_could_hide_its_faults(certify, tmp_path):
    outputs = *COMMAND, "--taps", ".out,logits"
    _, areas = certify(outputs, "--areas", "fp8,selection")
    assert areas["selection"]["status"] == "certified"

    # A profile widens the noise, and this one does so until faint faults are lost in it.
    profile = tmp_path / "profile.json"
    profile.write_text('{"all_reduce": {"type": "bf16", "ranks": 64}}')
    for port in outputs, (*COMMAND, "--taps", ".out,logits,final_norm"):
        _, areas = certify(port, "--areas", "fp8", "--profile", profile, status=1)
        assert areas["fp8"]["status"] == "not certified"
        assert "could not have shown norm-eps; add attn_norm" in areas["fp8"]["summary"]


def test_a_port_whose_own_weights_are_wrong_is_not_certified(certify):
    command = *COMMAND, "--norm-without-one"
    _, areas = certify(command, "--areas", "bf16", status=1)
    assert areas["bf16"]["cases"][0]["first"]["cause"] == "weight-one-missing"
    certificate, _ = certify(command, "--areas", "bf16", "--trust-weights")
    assert "input_layernorm" in str(certificate["warnings"])
