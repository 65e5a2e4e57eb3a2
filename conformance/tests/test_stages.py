"""Multi-token prediction, and prompts with image rows, against an independent NumPy port."""

import json

import numpy as np
import pytest
import tensor_files
from numpy_parts import STAGE_FAULTS, StagePort, outputs_of

PLACEHOLDER = 500
TOKENS = np.random.default_rng(7).integers(3, PLACEHOLDER, 36)
WITH_IMAGE = np.where(np.isin(np.arange(36), [4, 5, 6, 20, 21]), PLACEHOLDER, TOKENS)
ROWS = np.random.default_rng(8).normal(size=(5, 256)).astype(np.float32)


@pytest.fixture(scope="module")
def model(step5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages") / "model"
    settings = ("vocab_size=512", "num_hidden_layers=4", f"image_token_id={PLACEHOLDER}")
    step5("synth", "mini-mtp", *(w for each in settings for w in ("--set", each)), "--out", folder)
    return folder


@pytest.fixture(scope="module")
def port(model):
    return StagePort(model)


def stages_alone(taps):
    return {name: x for name, x in outputs_of(taps).items() if name.startswith(("mtp", "tokens"))}


@pytest.mark.parametrize("kept", [dict, outputs_of, stages_alone])
def test_the_port_is_conformant(step5, model, port, save, kept):
    report = step5.check(save(kept(port.run(TOKENS))), model=model)
    assert report["verdict"] == "conformant"
    assert report["taps"][-1]["tap"] == "mtp.2.logits"
    assert "freedoms" not in report


@pytest.mark.parametrize("fault", STAGE_FAULTS)
def test_each_fault_is_named_at_its_tap_and_from_outputs(step5, model, port, save, fault):
    taps, tap = port.run(TOKENS, fault), STAGE_FAULTS[fault]
    output = tap if tap.endswith("logits") else tap[:6] + "out"
    for kept, first_seen in (taps, tap), (outputs_of(taps), output):
        first = step5.check(save(kept), "--fail-fast", model=model, status=1)["first"]
        assert (first["tap"], first["cause"]) == (first_seen, fault)


@pytest.mark.parametrize(
    ("fault", "slip"),
    [
        ("mtp-hidden-normed", 0),
        ("mtp-concat-reversed", 0),
        ("mtp-lm-head", 0),
        ("mtp-token-shift", -1),
        ("mtp-token-shift", 1),
    ],
)
def test_the_stages_outputs_alone_name_the_wiring(step5, model, port, save, fault, slip):
    trace = save(stages_alone(port.run(TOKENS, fault, slip=slip)))
    assert step5.check(trace, "--fail-fast", model=model, status=1)["first"]["cause"] == fault


def test_a_constant_shift_of_positions_is_a_freedom(step5, model, port, save):
    taps = port.run(TOKENS, shift=lambda stage: 100 * stage + 1)
    assert step5.check(save(taps), model=model)["freedoms"] == [
        f"prediction stage {stage} adds {100 * stage + 1} to its positions" for stage in range(3)
    ]
    assert step5.check(save(outputs_of(taps)), model=model)["verdict"] == "conformant"

    taps["mtp.1.q_rope"] = port.run(TOKENS)["mtp.1.q_rope"]
    first = step5.check(save(taps), "--fail-fast", model=model, status=1)["first"]
    assert first["tap"] == "mtp.1.q_rope"


def test_a_stage_is_selected_by_its_layer_in_the_checkpoint(step5, model, port, save):
    report = step5.check(save(outputs_of(port.run(TOKENS))), "--layers", 5, model=model)
    assert [tap["tap"] for tap in report["taps"]] == ["mtp.1.out", "mtp.1.logits"]


def test_shards_of_the_stages_merge(step5, model, port, save, tmp_path):
    trace = save(outputs_of(port.run(TOKENS, "mtp-state-normed")))
    for shard, status in enumerate([0, 1]):
        words = ("--shard", f"{shard}/2", "--json", tmp_path / f"{shard}.json")
        step5("check", "--model", model, trace, *words, status=status)
    merged = step5("merge", tmp_path / "0.json", tmp_path / "1.json", "--json", "-", status=1)
    assert json.loads(merged.stdout)["first"]["cause"] == "mtp-state-normed"


def test_a_prompt_with_image_rows(step5, model, port, save, tmp_path):
    taps = port.run(WITH_IMAGE, images=ROWS)
    theirs = save(taps)
    assert step5.check(theirs, model=model)["verdict"] == "conformant"

    ours = tmp_path / "ours.safetensors"
    step5("record", "--model", model, "--mtp", "--tokens", theirs, "--prefill", 21, "--out", ours)
    assert step5.check(ours, model=model)["verdict"] == "exact"
    assert (tensor_files.load(ours)["embed"] == taps["embed"]).all()

    ignored = save(outputs_of(port.run(WITH_IMAGE)) | {"image_rows": ROWS})
    first = step5.check(ignored, "--fail-fast", model=model, status=1)["first"]
    assert (first["tap"], first["position"]) == ("layers.0.out", 4)


def test_rows_that_do_not_match_the_placeholders_are_refused(step5, model, port, save):
    trace = save(port.run(WITH_IMAGE, images=ROWS) | {"image_rows": ROWS[:4]})
    words = ("record", "--model", model, "--tokens", trace, "--digest", trace.with_name("digest"))
    for refused in words, ("check", "--model", model, trace):
        assert "4 image rows, expected one for each of the 5 placeholders" in step5.refusal(
            *refused
        )


def test_a_model_without_stages_is_refused_by_name(step5, port, save, tmp_path):
    model = ("--model", "synth:mini")
    for words in (
        ("record", *model, "--mtp", "--random-tokens", 9, "--out", tmp_path / "out"),
        ("generate", *model, "--prompt", "Hi", "--drafts", 1),
        ("check", *model, save(stages_alone(port.run(TOKENS)))),
    ):
        assert "has no prediction stages" in step5.refusal(*words)


def test_drafts_change_nothing_that_is_generated(step5):
    words = ("--model", "synth:mini-mtp:1:num_hidden_layers=1", "--prompt", "Hi", "--json", "-")
    plain, drafted = (
        json.loads(step5("generate", *words, "--max-tokens", 5, "--drafts", count).stdout)
        for count in (0, 3)
    )
    assert drafted.pop("drafted") > drafted.pop("accepted")
    assert drafted == plain
    assert "expected at most 3" in step5.refusal("generate", *words, "--drafts", 4)
