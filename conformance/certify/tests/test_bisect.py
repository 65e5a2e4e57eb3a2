"""`bisect` on a few faults. slow_bisect.py tries all of them."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from protocol_port import COMMAND


@pytest.fixture(scope="module")
def bisected(step5, tmp_path_factory):
    """Most of `mini` is its vocabulary."""
    folder = tmp_path_factory.mktemp("models") / "few words"
    step5(
        "synth", "mini", "--set", "vocab_size=512", "--set", "num_hidden_layers=3", "--out", folder
    )
    return folder


@pytest.fixture
def bisect(step5, bisected, tmp_path):
    def run(command, *options, status=1, model=bisected):
        arguments = ("--model", model, "--out", tmp_path / "out", "--json", "-", *options)
        return json.loads(step5("bisect", *arguments, "--", *command, status=status).stdout)

    return run


def recheck(step5, result):
    return json.loads(step5(*result["reproducer"]["command"][1:], "--json", "-", status=1).stdout)


def test_a_seeded_fault_leaves_a_reproducer(step5, bisect):
    tap = "layers.0.attn_heads"
    result = bisect((step5.program, "serve", "--fault", "window-off-by-one"), "--random-tokens", 28)
    assert (result["outcome"], result["runs_to_locate"], len(result["runs"])) == ("op", 2, 4)
    assert (len(result["prompt"]["tokens"]), result["prompt"]["shortest"]) == (25, True)

    report = recheck(step5, result)
    assert [each["tap"] for each in report["taps"]] == [tap]
    first = report["first"]
    assert (first["tap"], first["position"], first["cause"]) == (tap, 24, "window-off-by-one")
    folder = Path(result["reproducer"]["folder"])
    expected = safetensors.numpy.load_file(folder / "expected.safetensors")[tap]
    found = safetensors.numpy.load_file(folder / "trace/found.safetensors")[tap]
    element = (0, *first["element"])
    assert (expected[element], found.reshape(expected.shape)[element]) == pytest.approx(
        (first["expected"], first["found"]), rel=2**-8
    )
    assert (folder / "trace/found.safetensors").stat().st_size < 100_000


def test_a_fused_kernel_is_reported_as_a_span(step5, bisect):
    result = bisect((*COMMAND, "--fault", "fused"), "--random-tokens", 8)
    assert (result["outcome"], result["first"]["tap"]) == ("span", "layers.1.mlp_act")
    inside = ["layers.1.mlp_gate", "layers.1.mlp_up"]
    assert result["unseen"] == inside
    span = {"from": ["layers.1.ffn_norm"], "to": "layers.1.mlp_act", "by": inside}
    assert result["bypassed"] == span
    assert recheck(step5, result)["first"]["tap"] == "layers.1.mlp_act"


def test_the_budget_is_kept(bisect):
    result = bisect((*COMMAND, "--fault", "nan"), "--random-tokens", 12, "--budget", 1)
    assert (result["outcome"], result["first"]["tap"]) == ("span", "layers.2.out")
    assert (len(result["runs"]), result["prompt"]["shortest"]) == (1, False)


def test_a_back_end_passes_at_once(step5, bisect):
    model = "synth:mini:2:vocab_size=512:num_hidden_layers=4"
    result = bisect((step5.program, "serve"), "--random-tokens", 8, status=0, model=model)
    assert (result["outcome"], len(result["runs"])) == ("passed", 1)


@pytest.mark.parametrize(
    ("flag", "failure", "detail"),
    [
        ("--partial", "garbage", "lacks the rows 0-6"),
        ("--other-tokens", "stale", "differ from the job's"),
        ("--spoilt-weights", "garbage", "input_layernorm"),
    ],
)
def test_an_unusable_answer_decides_nothing(bisect, flag, failure, detail):
    result = bisect((*COMMAND, flag), "--random-tokens", 8)
    assert (result["outcome"], result["port_failure"]["failure"]) == ("undecided", failure)
    assert detail in result["port_failure"]["detail"]


def test_offline_it_only_advises(step5, own_taps, save, tmp_path):
    def advise(*traces, status=1):
        arguments = ("--model", "synth:mini", "--offline", *traces, "--json", "-")
        return json.loads(step5("bisect", *arguments, status=status, cwd=tmp_path).stdout)

    def dump(names, file):
        return save({name: own_taps[name] for name in ["tokens", *names]}, file)

    correct = own_taps["layers.2.out"].copy()
    own_taps["layers.2.out"][7] += np.float32(0.5)
    coarse = dump(advise(status=0)["next"]["taps"], "coarse.safetensors")
    advice = advise(coarse)["next"]
    assert advice["last_layer"] == 2
    assert "layers.2.q_rope" in advice["taps"]
    assert "layers.1.q_rope" not in advice["taps"]

    result = advise(coarse, dump(advice["taps"], "fine.safetensors"))
    assert (result["outcome"], result["first"]["tap"], result["next"]) == (
        "op",
        "layers.2.out",
        None,
    )
    own_taps["layers.2.out"] = correct
    result = advise(coarse, dump(advice["taps"], "fine.safetensors"))
    assert (result["outcome"], result["bypassed"]["to"]) == ("span", "layers.2.out")
    assert not (tmp_path / "step5-bisect").exists()
