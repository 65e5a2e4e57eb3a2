"""Schedules, on short cases. slow_serving.py runs every area with every bug."""

# ruff: noqa: F811

import json
import sys

import numpy as np
import pytest
import tensor_files
from serving_port import COMMAND
from test_certify import certify  # noqa: F401

TAPS = ["layers.0.out", "layers.3.summaries", "layers.3.region_scores", "layers.7.out", "logits"]
TOKENS = np.random.default_rng(3).integers(0, 512, (3, 70))
TOKENS[1, :45] = TOKENS[0, :45]
TOKENS[2, :50] = TOKENS[1, :50]
STEPS = [
    [{"sequence": 0, "tokens": 47, "rejected": [1, 2, 3]}],
    [{"sequence": 0, "tokens": 2}, {"sequence": 1, "tokens": 9, "rejected": [4] * 30}],
    [{"sequence": 2, "tokens": 19}, {"sequence": 0, "tokens": 21}],
    [{"sequence": 1, "tokens": 16, "rejected": [5] * 11}, {"sequence": 2, "tokens": 1}],
]


@pytest.fixture(scope="module")
def model(step5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving") / "model"
    step5("synth", "mini", "--set", "vocab_size=512", "--out", folder)
    return folder


@pytest.fixture
def job(model, tmp_path):
    def write(change=lambda _: None, taps=TAPS):
        sequences = [
            {"tokens": tokens.tolist(), "taps": taps, "out": str(tmp_path / f"{i}.safetensors")}
            for i, tokens in enumerate(TOKENS)
        ]
        sequences[1]["prefix"] = {"of": 0, "tokens": 45}
        sequences[2]["prefix"] = {"of": 1, "tokens": 50}
        fields = {"format": "step5-job", "version": 1, "id": "1", "kind": "schedule"}
        fields |= {"model": str(model), "experts": "fp8", "reply": str(tmp_path / "reply.json")}
        fields |= {"sequences": sequences, "steps": json.loads(json.dumps(STEPS))}
        change(fields)
        (tmp_path / "job.json").write_text(json.dumps(fields))
        return tmp_path / "job.json"

    return write


def test_a_schedule_changes_no_bit(step5, model, job, tmp_path):
    step5("serve", "--once", job())
    for i, cached in enumerate([0, 45, 50]):
        np.save(tmp_path / "ids.npy", TOKENS[i])
        step5("record", "--model", model, "--tokens", tmp_path / "ids.npy", "--out", tmp_path / "p")
        plain, found = (tensor_files.load(tmp_path / name) for name in ("p", f"{i}.safetensors"))
        for tap in TAPS:
            first = 0 if tap == "logits" else cached // (8 if "summaries" in tap else 1)
            assert found[tap].tobytes() == plain[tap][first:].tobytes(), (i, tap)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda job: job["steps"].pop(), "take sequence 1 to 54 tokens, expected all 70"),
        (lambda job: job["steps"].reverse(), "that sequence 0 has not yet been fed"),
        (lambda job: job["steps"].append(STEPS[0]), "sequence 0 is fed past its 70 tokens"),
        (lambda job: job["steps"][0].extend(STEPS[0]), "is fed twice"),
        (lambda job: job["steps"][0][0].update(sequence=3), "sequence 3 does not exist"),
        (lambda job: job["sequences"][1]["prefix"].update(tokens=46), "other tokens in its prefix"),
        (lambda job: job["sequences"][1]["prefix"].update(of=1), "has not yet been fed"),
        (lambda job: job["sequences"][1]["prefix"].update(tokens=70), "prefix.tokens"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused(step5, job, change, complaint):
    assert complaint in step5.refusal("serve", "--once", job(change))


def test_bisect_shrinks_a_schedule_to_what_provokes_the_bug(step5, model, job, tmp_path):
    def bisect(schedule, *port, status):
        options = "--model", model, "--schedule", schedule, "--out", tmp_path / "b", "--json", "-"
        return json.loads(step5("bisect", *options, "--", *COMMAND, *port, status=status).stdout)

    schedule = job(taps=[f"layers.{layer}.out" for layer in range(8)] + ["logits"])
    assert bisect(schedule, status=0)["outcome"] == "passed"
    assert bisect(schedule, "--disown", "prefix", status=1)["outcome"] == "undecided"
    result = bisect(schedule, "--bug", "no-roll-back-in-a-full-window", status=1)
    assert result["schedule"]["summary"] == "1 sequence in 2 steps, with decode and rejected drafts"
    assert (result["schedule"]["smallest"], result["first"]["tap"]) == (True, "layers.0.out")
    bisect(result["schedule"]["job"], status=0)


IGNORES_PREFIXES = """
import json, subprocess, sys
job = json.load(open(sys.argv[-1]))
for sequence in job["sequences"]:
    sequence.pop("prefix", None)
json.dump(job | {"kind": "batch"}, open(sys.argv[-1], "w"))
subprocess.run([sys.argv[1], "serve", "--once", sys.argv[-1]], check=True)
"""


def test_a_port_that_silently_recomputes_a_prefix_does_not_pass(step5, model, job, tmp_path):
    options = "--model", model, "--schedule", job(), "--out", tmp_path / "b"
    port = sys.executable, "-c", IGNORES_PREFIXES, step5.program
    assert "not honoured: prefix" in step5("bisect", *options, "--", *port, status=1).stdout


def test_what_a_port_does_not_honour_is_not_certified(certify):
    port = *COMMAND, "--max-tokens", "40", "--disown", "rejected"
    certificate, areas = certify(port, "--areas", "drafts", status=1)
    assert areas["drafts"]["summary"].endswith("incomplete: not honoured: rejected")
    omitted = {each["what"]: each["reason"] for each in certificate["coverage"]["not_exercised"]}
    assert omitted["drafts"] == areas["drafts"]["summary"]
    assert {"very-long", "the real weights", "prefix"} <= set(omitted)
