"""The whole of `certify`."""

# ruff: noqa: F811

import sys

from protocol_port import COMMAND
from support import ROOT
from test_certify import certify  # noqa: F401

# The cpu back end without DSA: it runs on a config that keeps every region, and hides the indexer.
DENSE = """
import json, pathlib, subprocess, sys, tempfile
program, manner, path = sys.argv[1:]
job = json.load(open(path))
if job["kind"] != "model" or (manner == "refuse" and len(job["tokens"]) > 4104):
    with open(job["reply"], "w") as file:
        json.dump({"id": job["id"], "status": "unsupported"}, file)
    sys.exit()
with tempfile.TemporaryDirectory() as folder:
    model, folder = pathlib.Path(job["model"]), pathlib.Path(folder)
    for file in model.glob("model*"):
        (folder / file.name).symlink_to(file)
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["sparse_config"]["topk"] = 1024
    (folder / "config.json").write_text(json.dumps(config))
    job["model"] = str(folder)
    job["taps"] = [tap for tap in job["taps"] if tap.endswith((".out", "final_norm", "logits"))]
    (folder / "job.json").write_text(json.dumps(job))
    subprocess.run([program, "serve", "--once", folder / "job.json"], check=True)
"""
# Refuses what passes the limit, or else answers it with values that are not numbers.
CARELESS = """
import json, sys, numpy, safetensors.numpy
job = json.load(open(sys.argv[-1]))
refuses = sys.argv[1] == "refuse"
rows = numpy.full((len(job["tokens"]), 256), numpy.nan, "f4")
trace = {"tokens": numpy.array(job["tokens"]), "layers.0.out": rows}
safetensors.numpy.save_file(trace, job["out"])
with open(job["reply"], "w") as file:
    json.dump({"id": job["id"], "status": "unsupported" if refuses else "done"}, file)
"""

DENSE_AREAS = ("--skip", "bf16,nvfp4,decode,repeatability")


def test_the_cpu_back_end_is_exact(step5, certify):
    certificate, areas = certify((step5.program, "serve"), "--require", "exact", "--tier", "sparse")
    assert {area["verdict"] for area in areas.values()} == {"exact"}
    assert certificate["long_contexts"] == "correct"
    assert certificate["warnings"] == [
        "conformant either way: RoPE's angles are rounded to BF16",
        "conformant either way: biases are added before a product is rounded",
    ]
    assert certificate["coverage"]["missing_taps"] == []
    assert certificate["coverage"]["not_ruled_out"] == []


def test_a_dense_port_that_refuses_is_certified_to_its_limit(step5, certify):
    certificate, areas = certify(
        (sys.executable, "-c", DENSE, step5.program, "refuse"), *DENSE_AREAS
    )
    assert (certificate["tier"], certificate["long_contexts"]) == ("dense", "refused")
    assert areas["selection"]["summary"] == "not run: the port refuses long contexts"


def test_a_dense_port_that_answers_fails(step5, certify):
    command = (sys.executable, "-c", DENSE, step5.program, "answer")
    certificate, areas = certify(command, *DENSE_AREAS, status=1)
    assert (certificate["tier"], certificate["long_contexts"]) == ("dense", "silently wrong")
    assert areas["long-context"]["cases"][-1]["first"]["cause"] == "dense-past-topk"


def test_an_independent_port_is_conformant(certify):
    certificate, areas = certify(COMMAND)
    assert (certificate["verdict"], certificate["tier"]) == ("conformant", "short")
    assert areas["nvfp4"]["status"] == areas["batch"]["status"] == "not certified"


def test_other_bits_fail_repeatability(certify):
    _, areas = certify((*COMMAND, "--fault", "unrepeatable"), "--areas", "repeatability", status=1)
    assert areas["repeatability"]["cases"][0]["detail"].startswith("layers.3.out has other bits")


def test_a_profile_and_own_weights_are_honoured(certify):
    command = (*COMMAND, "--quantised")
    profile = ROOT / "conformance/tests/quantised.profile.json"
    certificate, _ = certify(command, "--areas", "bf16,fp8", "--profile", profile)
    assert certificate["profile"]["declares"]
    assert [
        0.05 < own["furthest"]["relative_error"] < 0.2 for own in certificate["own_weights"]
    ] == [True] * 2
    certify(command, "--areas", "fp8", status=1)


def test_a_refusal_is_told_from_a_wrong_answer(certify):
    for manner, expected in (("refuse", "refused"), ("answer", "silently wrong")):
        command = (sys.executable, "-c", CARELESS, manner)
        certificate, _ = certify(command, "--areas", "long-context", "--fail-fast", status=1)
        assert certificate["long_contexts"] == expected
