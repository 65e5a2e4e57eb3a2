"""A trace that can show little must say so, and must not be judged by what it cannot show."""

from xml.etree import ElementTree

import numpy as np
from varied_port import Freedoms, VariedPort


def test_a_pass_that_rules_out_little_says_so_first(step5, own_taps, save, tmp_path):
    trace = save({name: own_taps[name] for name in ("tokens", "layers.0.attn_norm")})
    check = "check", "--model", "synth:mini", trace
    line = step5(*check).stdout.splitlines()[0]
    assert line.startswith("PASS: exact")
    assert "only 2 of 37 wrong functions ruled out" in line

    files = "--junit", tmp_path / "junit.xml", "--html", tmp_path / "page.html"
    line = step5(*check, "--require-coverage", 50, *files, status=1).stdout.splitlines()[0]
    assert line.startswith("FAIL: exact")
    assert "(50% required)" in line
    assert ElementTree.parse(files[1]).find("*/*[@name='coverage']/failure") is not None
    assert "Failed: exact; only 2 of 37" in files[3].read_text()
    report = step5.check(trace, "--require-coverage", 50, status=1)
    assert not report["passed"]
    assert [report["coverage"][k] for k in ("ruled_out", "wrong_functions")] == [2, 37]


def test_a_full_trace_has_the_coverage(step5, own_trace):
    done = step5("check", "--model", "synth:mini", own_trace, "--require-coverage", 90)
    assert "ruled out" not in done.stdout.splitlines()[0]


def test_the_logits_of_a_deep_port_say_nothing(step5, save, tmp_path):
    model = tmp_path / "deep"
    settings = "num_hidden_layers=72", "vocab_size=512", "moe_intermediate_size=128"
    step5("synth", "mini", "--out", model, *(x for each in settings for x in ("--set", each)))
    tokens = np.random.default_rng(3).integers(0, 512, 48)
    taps = VariedPort(model).run(tokens, freedoms=Freedoms("split-8"), logits=True)
    trace = save({name: taps[name] for name in ("tokens", "logits")})
    line = step5("check", "--model", model, trace).stdout.splitlines()[0]
    assert "only 0 of 37 wrong functions ruled out" in line

    zeros = save({"tokens": tokens, "logits": 0 * taps["logits"]})
    assert step5.check(zeros, model=model, status=1)["verdict"] == "wrong"
