"""`check` against an independent port."""

from xml.etree import ElementTree

import numpy as np
import pytest
from numpy_port import Port
from tensor_files import BF16

TOKENS = np.random.default_rng(7).integers(0, 128896, 56)


@pytest.fixture(scope="module")
def port(mini_folder):
    return Port(mini_folder)


@pytest.fixture(scope="module")
def correct(port):
    return port.run(TOKENS)


def only(taps, *endings):
    return {name: value for name, value in taps.items() if name.endswith(("tokens", *endings))}


def test_a_correct_port_is_conformant(step5, correct, save, mini_folder):
    report = step5.check(save(correct), model=mini_folder)
    assert (report["verdict"], report["first"], report["findings"]) == ("conformant", None, [])
    assert report["possible"] == ["conformant"]
    assert (
        step5.check(save(correct), "--require", "exact", "--layers", 3, status=1)["first"] is None
    )


def test_layer_outputs_pass_and_say_what_they_hide(step5, correct, save):
    report = step5.check(save(only(correct, ".out", "final_norm")), "--drift")
    assert report["verdict"] == "conformant"
    assert report["possible"] == ["conformant", "approximate", "wrong"]
    hidden = {spot["fault"]: spot["add"] for spot in report["coverage"]["not_ruled_out"]}
    assert hidden["swiglu-bf16"] == ["mlp_gate", "mlp_up", "mlp_act"]
    assert "final-norm-fp32" not in hidden
    first, *_, last = report["drift"]
    assert first["inherited"] == 0 < first["own"]
    assert last["inherited"] > last["own"]


def test_logits_alone_tell_this_model_from_another(step5, correct, save):
    trace = save({name: correct[name] for name in ("tokens", "logits")})
    assert step5.check(trace)["verdict"] == "conformant"
    report = step5.check(trace, model="synth:mini:2", status=1)
    assert "another model" in report["warnings"][0]


def test_a_tap_stored_narrower_is_no_finding(step5, correct, save):
    floats = {
        name: value.astype(BF16) for name, value in correct.items() if value.dtype.kind == "f"
    }
    assert step5.check(save(correct | floats), "--layers", "3,7")["verdict"] == "conformant"


@pytest.mark.parametrize("narrow", [np.float32, np.float16])
def test_another_precision_is_approximate(step5, port, save, narrow):
    trace = save(port.run(TOKENS, narrow))
    assert step5.check(trace, "--layers", "0,3", status=1)["verdict"] == "approximate"


@pytest.mark.parametrize(
    ("rounding", "tap", "cause"),
    [
        ("before rope", "q_rope", "qk-norm-unrounded"),
        ("gate", "attn_gated", None),
        ("mlp_act", "mlp_act", "activations-fp32"),
    ],
)
def test_one_dropped_rounding_fails_at_its_tap(step5, port, save, rounding, tap, cause):
    trace = save(port.run(TOKENS[:16], unrounded=[rounding]))
    report = step5.check(trace, "--layers", 0, status=1)
    assert report["verdict"] == "approximate"
    assert (report["first"]["tap"], report["first"]["cause"]) == (f"layers.0.{tap}", cause)
    step5.check(trace, "--layers", 0, "--require", "approximate")


def test_independent_faults_are_each_found_and_described(step5, correct, save):
    taps = {name: value.copy() for name, value in correct.items()}
    taps["layers.0.attn_heads"][:, 5] = 0
    taps["layers.1.mlp_out"] *= 2
    taps["layers.1.q_proj"][50:] = taps["layers.1.q_proj"][49]
    taps["layers.3.router_weights"] *= 3
    taps["layers.3.expert_up"][taps["layers.3.router_ids"] == 17] *= -1
    findings = step5.check(save(taps), "--layers", "0,1,3", status=1)["findings"]
    patterns = {finding["tap"]: " ".join(finding["pattern"]) for finding in findings}
    assert "only in head 5" in patterns["layers.0.attn_heads"]
    assert "2 times the expected" in patterns["layers.1.mlp_out"]
    assert "from 50 on" in patterns["layers.1.q_proj"]
    assert "only in expert 17" in patterns["layers.3.expert_up"]
    causes = {finding["tap"]: finding["cause"] for finding in findings if finding["cause"]}
    assert causes == {"layers.3.router_weights": "router-scale-twice"}


def test_a_scale_grid_listed_by_column_is_named(step5, mini_folder, save):
    port = Port(mini_folder)
    name = "model.layers.3.moe.gate_proj.weight_scale_inv"
    port.weights[name] = port.weights[name].swapaxes(1, 2).reshape(port.weights[name].shape)
    first = step5.check(save(port.run(TOKENS[:16])), "--layers", 3, status=1)["first"]
    assert (first["tap"], first["cause"]) == ("layers.3.expert_gate", "fp8-scale-transposed")


def test_a_nan_is_reported_once_where_it_began(step5, correct, save):
    taps = {name: value.copy() for name, value in correct.items()}
    for name in ("mlp_act", "mlp_out", "out"):
        taps[f"layers.1.{name}"][9, 3] = np.nan
    report = step5.check(save(taps), "--layers", "1,2", "--require", "approximate", status=1)
    assert [(f["tap"], f["position"]) for f in report["findings"]] == [("layers.1.mlp_act", 9)]


def test_names_from_a_trace_stay_text_in_every_report(step5, correct, save, tmp_path):
    taps = only(correct, "embed") | {"<script>\x1b[2J": correct["embed"]}
    taps["embed"] = taps["embed"] * 2
    page, junit = tmp_path / "report.html", tmp_path / "report.xml"
    done = step5(
        "check", "--model", "synth:mini", save(taps), "--html", page, "--junit", junit, status=1
    )
    assert "<script>\\x1b[2J" in done.stderr
    assert "<script>" not in page.read_text()
    assert "&#60;script&#62;" in page.read_text()
    suite = ElementTree.parse(junit).getroot()[0]
    assert suite.get("failures") == "1"
    assert "<script>" in suite.find("system-err").text
