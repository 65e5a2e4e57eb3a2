"""`synth`, `record` and `conform`: checkpoints, goldens and bad input."""

import hashlib
import json
import resource
import shutil

import numpy as np
import pytest
import safetensors
import tensor_files
from conftest import ROOT

INDEX = "model.safetensors.index.json"
NORM = "model.layers.3.input_layernorm.weight"


def record(model, out, *args):
    return ("record", "--model", model, "--out", out, *(args or ("--random-tokens", 3)))


@pytest.fixture
def linked_model(mini_folder, tmp_path):
    """As in a Hugging Face cache, each file is a link. A test replaces the ones it changes."""
    folder = tmp_path / "model"
    folder.mkdir()
    for file in mini_folder.iterdir():
        (folder / file.name).symlink_to(file)
    return folder


def own_copy(path):
    source = path.resolve()
    path.unlink()
    return shutil.copy(source, path)


def move_tensor(folder, name, value):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"].pop(name)
    if value is not None:
        index["weight_map"][name] = "extra.safetensors"
        tensor_files.save({name: value}, folder / "extra.safetensors")
    own_copy(folder / INDEX).write_text(json.dumps(index))


def test_synth_matches_the_published_hashes(mini_folder):
    found = []
    for shard in mini_folder.glob("*.safetensors"):
        for name, item in safetensors.deserialize(shard.read_bytes()):
            shape = ",".join(map(str, item["shape"]))
            found.append(
                f"{hashlib.sha256(item['data']).hexdigest()} {name} {item['dtype']} {shape}"
            )
    expected = (ROOT / "fixtures/tests/mini-seed1.sha256.txt").read_text().splitlines()
    assert sorted(found) == sorted(expected)


def test_a_reloaded_model_gives_the_same_file(step5, linked_model, own_trace, tmp_path):
    (linked_model / "unlisted.safetensors").write_text("left alone")
    out = tmp_path / "again.safetensors"
    done = step5(*record(linked_model, out, "--random-tokens", 44, "--chunk", 7, "--threads", 7))
    assert out.read_bytes() == own_trace.read_bytes()
    assert len(done.stdout.removeprefix("logits_hash = ").strip()) == 16


def test_the_index_decides_between_copies(step5, linked_model, tmp_path):
    move_tensor(linked_model, NORM, np.zeros(256, np.float32))
    out = tmp_path / "t.safetensors"
    assert step5(*record(linked_model, out)).stdout != step5(*record("synth:mini", out)).stdout


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (NORM, None, f"{INDEX}: tensor {NORM} is missing, expected F32 [256]"),
        (NORM, np.zeros(255, np.float32), f"tensor {NORM} is F32 [255], expected F32 [256]"),
        (NORM, np.full(256, np.nan, np.float32), "layers.3.router_ids: a score at position 0"),
        ("model.layers.4.moe.up_proj.weight_scale_inv", None, "weight_scale_inv is missing"),
    ],
)
def test_a_bad_tensor_is_named(step5, linked_model, tmp_path, name, value, message):
    move_tensor(linked_model, name, value)
    assert message in step5.refusal(*record(linked_model, tmp_path / "t.safetensors"))
    assert [file.name for file in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:20], "is truncated"),
        (lambda data: b"", "no safetensors header"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named(step5, linked_model, tmp_path, damage, message):
    shard = own_copy(sorted(linked_model.glob("*.safetensors"))[1])
    shard.write_bytes(damage(shard.read_bytes()))
    line = step5.refusal(*record(linked_model, tmp_path / "t.safetensors"))
    assert shard.name in line
    assert message in line


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        ("synth:mini", ("--random-tokens", 1048577), "expected at most 1048576"),
        ("synth:mini", ("--random-tokens", 3, "--prefill", 4), "--prefill is 4"),
        ("synth:mini", ("--random-tokens", 3, "--rows", "1-3"), "from 1 to 2"),
        ("synth:mini", ("--random-tokens", 3, "--taps", "nothing"), "matches no tap"),
        ("synth:mini", ("--random-tokens", 3, "--backend", "tpu"), "expected scalar, cpu"),
        ("synth:maxi", (), "expected one of mini"),
        ("synth:mini:x", (), "the seed is not a whole number"),
        ("nowhere", (), "nowhere: is not a folder"),
    ],
)
def test_a_bad_request_is_refused(step5, tmp_path, model, args, message):
    assert message in step5.refusal(*record(model, tmp_path / "t", *args))


def test_a_failed_write_leaves_the_old_file(step5, tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    out = tmp_path / "t.safetensors"
    out.write_text("old")
    assert "cannot write" in step5.refusal(
        *record("synth:mini", out), status=3, preexec_fn=small_disk
    )
    assert (out.read_text(), list(tmp_path.iterdir())) == ("old", [out])


def test_synth_spares_another_checkpoint(step5, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "holds config.json" in step5.refusal("synth", "long", "--out", tmp_path)


def test_without_a_device_cuda_is_an_environment_error(step5, tmp_path):
    args = record("synth:mini", tmp_path / "t", "--random-tokens", 3, "--backend", "cuda")
    assert "cuda" in step5.refusal(*args, status=3, env={"CUDA_VISIBLE_DEVICES": ""})
