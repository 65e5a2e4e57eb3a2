"""Traces of layer outputs alone, from the NumPy port, which shares no code with the checker."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensor_files
from gap_campaign import Campaign, drawn_campaign, ruled_out
from numpy_faults import Fault


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("campaign")


@pytest.fixture(scope="module")
def campaign(step5, folder):
    return Campaign(step5.program, folder, seed=1, length=100)


def test_a_pass_rules_out_the_wrong_functions_and_says_how_sharp_it_was(step5, campaign):
    report = campaign.check(campaign.trace())
    assert report["verdict"] == "conformant"
    assert len(ruled_out(report)) >= 30
    assert report == campaign.check(campaign.trace(), "--threads", 1)

    # What it claims to see, it sees.
    smallest = report["coverage"]["smallest_seen"]["shared expert"]
    assert 2**-8 < smallest < 0.01
    found = campaign.check(campaign.trace(Fault("shared-factor", 5, factor=1 + smallest)))
    assert (found["verdict"], found["first"]["layer"]) == ("wrong", 5)
    text = step5("check", "--model", campaign.model, campaign.trace()).stdout
    assert re.search(r"smallest error .* shared expert 0\.\d+%", text)


def test_a_trace_that_is_too_short_is_told_apart_from_one_that_is_too_noisy(step5, folder):
    short = Campaign(step5.program, folder, seed=1, length=20)
    spots = short.check(short.trace())["coverage"]["not_ruled_out"]
    reasons = {spot["fault"]: spot["reason"] for spot in spots}
    assert "add later or more rows" in reasons["window-off-by-one"]
    assert "add later or more rows" in reasons["score-no-relu"]
    assert "less there than noise" in reasons["swiglu-bf16"]


@pytest.mark.parametrize(
    ("fault", "name", "index"),
    [
        (Fault("routed-factor", 4, factor=0.99), "routed sum", None),
        (Fault("shared-factor", 3, factor=5), "shared expert", None),
        (Fault("dense-factor", 1, factor=1.01), "dense MLP", None),
        (Fault("attention-factor", 2, factor=0.99), "attention output", None),
        (Fault("head-factor", 3, factor=0, head=5), "head", 5),
        (Fault("head-factor", 6, factor=1.1, head=0), "head", 0),
        (Fault("expert-factor", 5, factor=0.8, expert=7), "expert", 7),
    ],
    ids=lambda value: value.name if isinstance(value, Fault) else "",
)
def test_a_factor_on_one_part_is_measured(campaign, fault, name, index):
    first = campaign.check(campaign.trace(fault))["first"]
    assert (first["verdict"], first["layer"], first["cause"]) == ("wrong", fault.layer, None)
    (measured,) = first["measured"]
    assert (measured["name"], measured["index"], measured["expected"]) == (name, index, 1)
    assert abs(measured["found"] - fault.factor) < 4 * measured["uncertainty"] < 0.03


def test_a_measurement_is_put_in_words(step5, campaign):
    trace = campaign.trace(Fault("head-factor", 3, factor=0, head=5))
    text = step5("check", "--model", campaign.model, trace, status=1).stdout
    assert re.search(r"head 5 contributes -?0\.00\d* ± 0\.00\d+ of what it should", text)


def test_the_rows_that_faults_are_tried_in_are_not_taken_for_the_failing_ones(step5, folder):
    longer = Campaign(step5.program, folder, seed=1, length=200)
    trace = longer.trace(Fault("routed-factor", 4, factor=0.99))
    assert "at every position checked" in longer.check(trace, "--layers", 4)["first"]["pattern"]
    noisy = Campaign(step5.program, folder, seed=1, length=200, precision="fp8")
    first = noisy.check(noisy.trace("norm-eps"), "--layers", 0)["first"]
    assert any("only a sample of the rows" in note for note in first["pattern"])


def test_a_stale_cache_row_is_wrong_from_its_position_on(campaign):
    first = campaign.check(campaign.trace(Fault("stale-cache-row", 4, position=30)))["first"]
    assert (first["verdict"], first["layer"], first["position"]) == ("wrong", 4, 30)
    assert first["cause"] is None


def test_a_lost_block_of_inputs_is_measured(campaign):
    fault = Fault("short-product", 2, product="attn_out", ignored=64)
    first = campaign.check(campaign.trace(fault))["first"]
    assert (first["verdict"], first["layer"]) == ("wrong", 2)
    assert [each["name"] for each in first["measured"]] == ["last block of 64 inputs to attn_out"]


@pytest.mark.parametrize(
    ("precision", "name"),
    [
        ("none", "regions-tie-high"),
        ("fp8", "norm-eps"),
        ("fp8", "index-k-rmsnorm"),
        ("int8", "window-off-by-one"),
        ("nvfp4", "router-bias-in-weights"),
        ("nvfp4", "summary-plain-mean"),
    ],
)
def test_faint_faults_are_named_under_quantised_inputs(step5, folder, precision, name):
    quantised = Campaign(step5.program, folder, seed=1, length=100, precision=precision)
    first = quantised.check(quantised.trace(name))["first"]
    assert (first["verdict"], first["cause"]) == ("wrong", name)
    assert first["layer"] == quantised.first_changed_layer(name)


def test_a_rule_of_choice_that_is_only_likelier_than_none_is_not_the_cause(step5, folder):
    quantised = Campaign(step5.program, folder, seed=9003, length=100, precision="nvfp4")
    first = quantised.check(quantised.trace("score-all-heads"), "--layers", 3)["first"]
    assert first["cause"] == "score-all-heads"


@pytest.mark.parametrize(
    ("seed", "choices"),
    [
        (1, {"precision": "fp8"}),
        (2, {"precision": "int8", "harsh": True}),
        (3, {"precision": "nvfp4"}),
        # One row has a flip of regions that shows only with the flip of experts that it causes.
        (8, {"harsh": True, "bf16_dump": True}),
    ],
)
def test_correct_ports_pass(step5, folder, seed, choices):
    correct = drawn_campaign(step5.program, folder, seed, **choices)
    assert correct.check(correct.trace())["verdict"] == "conformant"


def test_massive_activations_do_not_hide_a_fault(step5, folder):
    harsh = Campaign(step5.program, folder, seed=8, length=40, harsh=True)
    assert np.abs(tensor_files.load(harsh.trace())["layers.4.out"][0]).max() > 25_000
    first = harsh.check(harsh.trace(Fault("routed-factor", 4, factor=1.02)))["first"]
    assert (first["verdict"], first["layer"]) == ("wrong", 4)
    assert first["measured"][0]["found"] == pytest.approx(1.02, abs=0.003)


class TestSample:
    def test_the_report_says_what_was_judged(self, step5, campaign):
        report = campaign.check(campaign.trace(), "--sample", 8)
        assert (report["verdict"], report["sample"]) == ("conformant", 8)
        assert {tap["rows"] for tap in report["taps"]} == {8}
        text = step5("check", "--model", campaign.model, campaign.trace(), "--sample", 8).stdout
        assert "8 rows" in text

    @pytest.mark.parametrize("name", ["window-off-by-one", "dense-past-topk"])
    def test_it_reaches_faults_of_late_rows(self, campaign, name):
        first = campaign.check(campaign.trace(name), "--sample", 4)["first"]
        assert (first["layer"], first["cause"]) == (campaign.first_changed_layer(name), name)

    @pytest.mark.parametrize("value", [np.nan, 0])
    def test_it_takes_a_row_that_stands_out(self, campaign, save, value):
        taps = tensor_files.load(campaign.trace())
        taps["layers.7.out"] = taps["layers.7.out"].copy()
        taps["layers.7.out"][37] = value
        first = campaign.check(save(taps), "--sample", 4)["first"]
        assert (first["verdict"], first["layer"], first["position"]) == ("wrong", 7, 37)

    def test_shards_merge_into_the_same_report(self, step5, campaign, tmp_path):
        trace = campaign.trace(Fault("routed-factor", 4, factor=0.9))
        command = ["check", "--model", campaign.model, trace, "--sample", 8]
        parts = [tmp_path / f"{shard}.json" for shard in range(2)]
        for shard, part in enumerate(parts):
            step5(*command, "--shard", f"{shard}/2", "--json", part, status=shard)
        merged = json.loads(step5("merge", *parts, "--json", "-", status=1).stdout)
        assert merged == json.loads(step5(*command, "--json", "-", status=1).stdout)

        step5(*command[:-1], 9, "--shard", "0/2", "--json", parts[0])
        assert "another check" in step5.refusal("merge", *parts)


def test_the_page_pictures_the_error_by_layer_and_position(step5, campaign, tmp_path):
    trace = campaign.trace(Fault("stale-cache-row", 4, position=30))
    step5("check", "--model", campaign.model, trace, "--html", tmp_path / "page.html", status=1)
    picture = (tmp_path / "page.html").read_text().partition("<svg")[2].partition("</svg>")[0]
    lines = dict(re.findall(r'<a href="#(layers\.\d\.out)">(.*)</a>', picture))
    assert len(lines) == 8

    red = {
        name: [int(x) for x in re.findall(r'fill="(?:#d1342f|#5c0d2e)" d="M(\d+) ', line)]
        for name, line in lines.items()
    }
    # Position 30 is stale, and stays in the window for 24 tokens.
    assert 30 <= min(red.pop("layers.4.out")) < 54
    assert not any(red.values())


def test_a_wrong_tie_rule_is_named_though_it_shows_only_beside_a_flip(step5, folder):
    """Stored, since it is one row's luck: the port with FP8 inputs and `regions-tie-high`."""
    campaign = Campaign(step5.program, folder, seed=1001, precision="fp8")
    first = campaign.check(
        Path(__file__).with_name("tie-beside-a-flip.safetensors"), "--layers", 7
    )["first"]
    assert (first["verdict"], first["causes"]) == ("wrong", ["regions-tie-high"])


def test_a_fault_that_hides_in_the_noise_is_not_ruled_out(step5, folder):
    campaign = Campaign(step5.program, folder, seed=1003, precision="nvfp4")
    assert "regions-tie-high" not in ruled_out(campaign.check(campaign.trace("regions-tie-high")))


def test_a_flip_is_followed_where_a_wrong_swap_would_bring_it_about(step5, folder):
    campaign = drawn_campaign(step5.program, folder, 4119, harsh=True, bf16_dump=True)
    assert campaign.check(campaign.trace(), "--layers", 3)["verdict"] == "conformant"


def test_one_region_too_few_of_512_is_found_though_128_rows_only_hint_at_it(step5, tmp_path):
    model, trace = "synth:mini:1:vocab_size=512:num_hidden_layers=4:topk=", tmp_path / "trace"
    step5(
        "record",
        "--model",
        model + "511",
        "--random-tokens",
        4400,
        "--taps",
        "layers.[23].out",
        "--out",
        trace,
    )
    first = step5.check(trace, "--layers", 3, model=model + "512", status=1)["first"]
    assert (first["verdict"], first["cause"]) == ("wrong", "regions-current-in-budget")
