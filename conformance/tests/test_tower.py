"""The vision tower against an independent NumPy port, and the tiling suite."""

import json

import numpy as np
import pytest
import tensor_files
from numpy_parts import TOWER_FAULTS, Tower, outputs_of

CROP, OVERVIEW = (
    np.random.default_rng(side).normal(size=(3, side, side)).astype(np.float32)
    for side in (112, 168)
)


@pytest.fixture(scope="module")
def model(step5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tower") / "model"
    settings = ("--set", "vocab_size=512", "--set", "num_hidden_layers=1")
    step5("synth", "mini-vision", *settings, "--shard-mb", 4, "--out", folder)
    return folder


@pytest.fixture(scope="module")
def tower(model):
    return Tower(model)


def result_alone(taps):
    return {name: taps[name] for name in ("pixels", "vision.image_rows")}


@pytest.mark.parametrize("fp32_angles", [False, True])
@pytest.mark.parametrize("rounds_twice", [False, True])
def test_each_reading_passes_and_is_named(step5, model, tower, save, fp32_angles, rounds_twice):
    pixels = CROP if fp32_angles == rounds_twice else OVERVIEW
    taps = tower.run(pixels, fp32_angles=fp32_angles, rounds_twice=rounds_twice)
    for kept in taps, outputs_of(taps):
        report = step5.check(save(kept), model=model)
        assert report["verdict"] == "conformant"
        assert report["freedoms"] == [
            f"RoPE's angles are {'kept in FP32' if fp32_angles else 'rounded to BF16'}",
            f"biases are added {'after' if rounds_twice else 'before'} a product is rounded",
        ]
    assert step5.check(save(result_alone(taps)), model=model)["verdict"] == "conformant"


@pytest.mark.parametrize("fault", TOWER_FAULTS)
def test_each_fault_is_named_at_its_tap_and_from_outputs(step5, model, tower, save, fault):
    taps = tower.run(CROP, fault, fp32_angles=True)
    first = step5.check(save(taps), "--fail-fast", model=model, status=1)["first"]
    assert (first["tap"], first["cause"]) == (TOWER_FAULTS[fault], fault)
    first = step5.check(save(outputs_of(taps)), "--fail-fast", model=model, status=1)["first"]
    assert first["cause"] == fault


def test_exchanged_axes_are_named_from_the_image_rows_alone(step5, model, tower, save):
    trace = save(result_alone(tower.run(OVERVIEW, "vision-axes-swapped", fp32_angles=True)))
    assert step5.check(trace, model=model, status=1)["first"]["cause"] == "vision-axes-swapped"


def test_a_recorded_tile_is_exact_and_its_rows_feed_the_text_model(step5, model, save, tmp_path):
    ours, text = tmp_path / "ours.safetensors", tmp_path / "text.safetensors"
    step5("record", "--model", model, "--tile", save({"pixels": CROP[None]}), "--out", ours)
    assert step5.check(ours, model=model)["verdict"] == "exact"

    (tmp_path / "tokens").write_text("5 128001 128001 128001 128001 6")
    words = ("--tokens", tmp_path / "tokens", "--image-rows", ours, "--out", text)
    step5("record", "--model", "synth:mini", *words)
    rows = tensor_files.load(ours)["vision.image_rows"]
    assert (tensor_files.load(text)["embed"][1:5] == rows).all()


@pytest.mark.parametrize(
    ("pixels", "complaint"),
    [
        (CROP[:, :98, :98], "98 pixels wide, expected 168 (an overview) or 112 (a crop)"),
        (CROP.transpose(1, 2, 0), "expected one normalised tile"),
        (CROP.view(np.uint8)[..., :112], "expected one normalised tile"),
        (np.full_like(CROP, np.nan), "has a NaN"),
    ],
)
def test_a_bad_tile_is_refused_by_name(step5, model, save, tmp_path, pixels, complaint):
    words = ("--tile", save({"pixels": pixels}), "--out", tmp_path / "out")
    assert complaint in step5.refusal("record", "--model", model, *words)


def test_a_checkpoint_without_the_tower_is_complete_but_refuses_a_tile(step5, model, tmp_path):
    def inspected(folder, status=0):
        return json.loads(step5("inspect", folder, "--json", "-", status=status).stdout)

    def written(tensors):
        tensor_files.save(tensors, tmp_path / "model.safetensors")
        return tmp_path

    assert inspected(model)["parts"]["vision"]["state"] == "complete"
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    tensors = {k: v for f in model.glob("*.safetensors") for k, v in tensor_files.load(f).items()}
    inspected(written(tensors | {"vision_model.ln_pre.bias": np.zeros(3, np.float32)}), status=1)

    text = written({name: x for name, x in tensors.items() if not name.startswith("vi")})
    assert inspected(text)["parts"]["vision"]["state"] == "absent"
    step5("record", "--model", text, "--random-tokens", 3, "--digest", tmp_path / "digest")
    words = ("record", "--model", text, "--random-tile", 112, "--digest", tmp_path / "digest")
    assert "vision tower" in step5.refusal(*words)


def test_the_tiling_suite_fails_a_wrong_rule_and_only_reports_disputed_sizes(step5):
    cases = step5("text-cases", "tile").stdout
    answers = [
        json.loads(line) for line in step5("tile", "--jsonl", input=cases).stdout.splitlines()
    ]
    expected = [json.loads(line)["expect"]["tokens"] for line in cases.splitlines()]
    assert [len(answer["ids"]) for answer in answers] == expected

    def judged(index, ids, status):
        changed = [*answers[:index], {"ids": ids}, *answers[index + 1 :]]
        lines = "".join(json.dumps(answer) + "\n" for answer in changed)
        return step5("check-text", "tile", input=lines, status=status).stdout

    assert "side-of-728: disputed" in judged(25, answers[2]["ids"], 0)
    assert "failed    full-hd: has 838 tokens" in judged(3, answers[4]["ids"], 1)
    assert "failed    xga" in judged(2, answers[2]["ids"][::-1], 1)
    assert (
        step5("tile", "1512x1512").stdout
        == "an overview and 3 × 3 crops of 504 pixels: 920 tokens\n"
    )
