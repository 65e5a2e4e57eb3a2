"""step5 inspect, on small checkpoints and on sparse files of the release's size."""

import json
import os
import shutil

import checkpoint_files as files
import pytest
from support import ROOT

FULL = ROOT / "fixtures" / "configs" / "full.json"


def inspect(step5, path, status=0):
    return json.loads(step5("inspect", path, "--json", "-", status=status).stdout)


def formats(report):
    return [layer["experts"] and layer["experts"]["down"] for layer in report["layers"]]


def assert_is_the_release(report):
    assert formats(report) == [None] * 3 + ["FP8"] * 85 + ["BF16"] * 3 + [None]
    full = [layer["layer"] for layer in report["layers"] if layer["attention"] == "full"]
    assert full == list(range(3, 92, 4))
    experts, rest = report["sizes"]["experts"], report["sizes"]["rest"]
    assert experts["tensors"] + rest["tensors"] == 1986
    assert (round(experts["bytes"] / 1e8), round(rest["bytes"] / 1e8)) == (6047, 277)
    dense, bf16 = report["warnings"]
    assert dense.startswith("layer 91: dense") and bf16.startswith("layers 88-90: BF16")
    assert report["mismatches"] == []


@pytest.fixture
def small(tmp_path):
    return files.write_small(tmp_path / "small")


def test_the_release_in_sparse_files(step5, tmp_path, request):
    config = json.loads(FULL.read_text())
    config["text_config"]["num_nextn_predict_layers"] = 3
    folder = files.write(tmp_path / "release", config, files.specs_of(config), shards=127)
    request.addfinalizer(lambda: shutil.rmtree(folder))
    report = inspect(step5, folder)
    assert_is_the_release(report)
    assert report["status"] == "complete" and report["sizes"]["present"]["tensors"] == 1986
    assert {kind: tally["tensors"] for kind, tally in report["skipped"].items()} == {
        "multi-token prediction": 1,
        "vision": 3,
    }
    assert "85 x MoE, FP8 experts, BF16 shared: 3-87" in step5("inspect", folder).stdout


def test_a_config_by_itself(step5, tmp_path):
    (tmp_path / "config.json").write_text(FULL.read_text())
    for path in (FULL, tmp_path):
        report = inspect(step5, path, status=1)
        assert_is_the_release(report)
        assert report["status"] == "incomplete"
        assert all(layer["assumed"] for layer in report["layers"])


def test_a_partial_download_is_told_what_it_lacks(step5, small):
    (small / "model-1.safetensors").unlink()
    size = (small / "model-2.safetensors").stat().st_size
    os.truncate(small / "model-2.safetensors", size - 1)
    os.truncate(small / "model-3.safetensors", 20)
    (small / "model-4.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    report = inspect(step5, small, status=1)
    assert (report["status"], formats(report)) == ("incomplete", ["FP8", "BF16", None])
    absent, short, headless, pointer = report["missing"]
    assert absent == "model-1.safetensors is not there"
    assert short == f"model-2.safetensors has {size - 1} of its {size} bytes"
    assert "is truncated" in headless and "Git LFS" in pointer

    for name in (files.INDEX, "config.json"):
        (small / name).unlink()
        report = inspect(step5, small, status=1)
        assert report["status"] == "incomplete" and f"{name} is not there" in report["missing"]


def test_every_mismatch_is_listed(step5, tmp_path):
    config = files.small_config()
    specs = files.specs_of(config)
    del specs["model.layers.0.moe.up_proj.weight_scale_inv"]
    specs["model.norm.weight"] = ("BF16", (144,))
    specs["lm_head.weight"] = ("BF16", (25, 144))
    for name in ("2.moe.router_bias", "4.input_layernorm.weight"):
        specs[f"model.layers.{name}"] = ("F32", (3,))
    folder = files.write(tmp_path / "model", config, specs)
    moved = {"vision_model.scalar": files.weight_map(folder)["vision_model.empty"]}
    files.edit_json(folder / files.INDEX, lambda index: index["weight_map"].update(moved))
    (folder / "old.safetensors").touch()

    report = inspect(step5, folder, status=1)
    assert report["status"] == "mismatched" and report["unlisted_shards"] == ["old.safetensors"]
    assert report["skipped"]["stray copies"]["tensors"] == 1
    assert [line.split()[0] for line in report["mismatches"]] == [
        "model.layers.0.moe.up_proj.weight_scale_inv",
        "model.norm.weight",
        "lm_head.weight",
        "model.layers.2.moe.router_bias",
        "model.layers.4.input_layernorm.weight",
        "vision_model.scalar",
    ]


def test_formats_come_from_the_scales_and_are_compared_with_the_config(step5, small, tmp_path):
    step5("convert", "--model", small, "--out", tmp_path / "out", "--recipe", "all")
    report = inspect(step5, tmp_path / "out")
    assert formats(report) == ["NVFP4", "NVFP4", None] and len(report["warnings"]) == 1
    assert report["layers"][2]["attention_format"] == "NVFP4"

    files.edit_json(small / "config.json", lambda c: c["quantization_config"].clear())
    report = inspect(step5, small)
    assert formats(report) == ["FP8", "BF16", None] and "wrong about 3" in report["warnings"][0]
    files.edit_json(small / "config.json", lambda c: c.pop("quantization_config"))
    assert "is FP8, which no" in inspect(step5, small, status=1)["mismatches"][0]


def test_norm_weights_with_one_added_are_noticed(step5, mini_folder, tmp_path):
    def add_one(values):
        for name in values:
            if name.endswith("norm.weight"):
                values[name] += 1

    shifted = files.write_small(tmp_path / "shifted", add_one)
    assert "1 was already added (model.layers.0.input" in inspect(step5, shifted)["warnings"][-1]
    assert "already added" not in step5("inspect", mini_folder).stdout


def test_what_is_no_checkpoint_is_refused(step5, small, tmp_path):
    assert "is not a folder" in step5.refusal("inspect", tmp_path / "nowhere")
    assert "no config.json" in step5.refusal("inspect", tmp_path)
    assert "also an input" in step5.refusal("inspect", small, "--json", small / "config.json")
    files.edit_json(small / files.INDEX, lambda index: index["weight_map"].update(x="/x"))
    assert "inside the checkpoint's folder" in step5.refusal("inspect", small)


@pytest.mark.parametrize(
    ("ignored", "is_true"),
    [
        (["*layers.0.moe.gate*"], True),  # the router, and not gate_proj
        (["model.layers.0.moe.experts"], False),
        (["*layers.0.moe.experts*"], False),
        (["*layers.0.moe*"], False),
        (["model.layers.0.moe.gate_proj"], False),
    ],
)
def test_ignore_lists_are_read_as_engines_read_them(step5, tmp_path, ignored, is_true):
    """The sample's experts are NVFP4, so a list that covers them is untrue."""
    folder = shutil.copytree(ROOT / "tools/tests/samples/nvfp4-v1", tmp_path / "model")
    files.edit_json(
        folder / "hf_quant_config.json",
        lambda settings: settings["quantization"]["exclude_modules"].extend(ignored),
    )
    assert (inspect(step5, folder)["warnings"] == []) == is_true
