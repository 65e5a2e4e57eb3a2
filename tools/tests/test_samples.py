"""Files that release 0.1.0 wrote keep opening, and its reports keep their fields.

Never write a sample again: add one for a new version. The samples of the certificate and the job
are opened in test_certify.py, of NVFP4 folders in test_convert.py, of a map in test_import.py, and
of vectors in conformance/vectors/tests.
"""

import json

import pytest
from support import SAMPLES, fields

TRACE = SAMPLES / "trace-v1.safetensors"
DIGEST = SAMPLES / "digest-v1.json"
SMALL_MODEL = SAMPLES / "nvfp4-v1"
VECTORS = SAMPLES.parents[2] / "conformance/vectors/tests/sample"


def sample(name):
    return json.loads((SAMPLES / name).read_text())


def test_a_trace_is_exact_and_is_written_the_same(step5, tmp_path):
    report = step5.check(TRACE, "--require", "exact")
    names = [tap["tap"] for tap in report["taps"]]
    assert len(names) == len(sample(DIGEST.name)["taps"])
    again = ("--tokens", TRACE, "--taps", ",".join(names), "--rows", "0,41-43")
    step5("record", "--model", "synth:mini", *again, "--out", tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == TRACE.read_bytes()


def test_a_digest_still_gates(step5, own_trace):
    assert step5("diff", DIGEST, TRACE).stdout.startswith("SAME")
    assert step5("diff", DIGEST, own_trace, status=1).stdout.startswith("CHANGED")  # other rows


def test_a_drafted_profile_declares_the_same(step5):
    report = step5.check(TRACE, "--profile", SAMPLES / "profile-v1.json", "--layers", 0)
    assert report["profile"]["declares"] == [
        "activations: f32",
        "indexer: bf16",
        "taps: {routed_out: bf16}",
        "cache: {keys: f16, values: {type: int8, block: row, scale: f16}}",
        "queries: f16",
        "product_inputs: {all: {type: int8, block: 32, scale: f16}, router: none}",
        "all_reduce: {type: bf16, ranks: 4}",
        "accept: [rope-table-fp32]",
    ]


def test_a_profile_with_every_key_is_read(step5):
    profile = SAMPLES / "profile-every-key-v1.json"
    report = step5.check(TRACE, "--profile", profile, "--layers", 0, "--no-gaps")
    assert report["profile"]["name"] == "every key"


def test_a_schedule_is_served_unless_it_has_too_many_sequences(step5, mini_folder, tmp_path):
    job = sample("schedule-v1.json") | {"model": str(mini_folder)}
    (tmp_path / "job.json").write_text(json.dumps(job))
    step5("serve", "--once", "job.json", cwd=tmp_path)
    assert json.loads((tmp_path / "reply.json").read_text())["status"] == "done"
    assert step5.check(tmp_path / "a.safetensors")["verdict"] == "exact"

    (tmp_path / "job.json").write_text(json.dumps(job | {"sequences": job["sequences"] * 1400}))
    assert "at most 4096 sequences" in step5.refusal("serve", "--once", "job.json", cwd=tmp_path)


def test_reports_of_shards_merge(step5):
    parts = [SAMPLES / f"check-v1-shard-{index}.json" for index in (1, 0)]
    merged = json.loads(step5("merge", *parts, "--json", "-", status=1).stdout)
    first = merged["first"]
    assert (first["tap"], first["cause"]) == ("layers.3.router_weights", "router-scale-twice")
    assert fields(sample(parts[1].name) | {"shard": None}) <= fields(merged)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (("diff", DIGEST, TRACE), 0),
        (("inspect", SMALL_MODEL), 0),
        (("check-op", VECTORS), 0),
        (("bisect", "--model", "synth:mini", "--offline", SAMPLES / "faulty-v1.safetensors"), 1),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_report_keeps_its_fields(step5, command, status):
    stored = sample(f"{command[0]}-v1.json")
    report = json.loads(step5(command[0], "--json", "-", *command[1:], status=status).stdout)
    assert (report["format"], report["version"]) == (stored["format"], 1)
    assert fields(stored) <= fields(report)
