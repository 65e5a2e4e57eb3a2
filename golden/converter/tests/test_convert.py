"""step5 convert: the values, the layout, and what is left when it is stopped or refuses."""

import fcntl
import fnmatch
import json
import os
import pty
import random
import resource
import shutil
import subprocess
import time

import checkpoint_files as files
import ml_dtypes
import numpy as np
import pytest
from support import SAMPLES
from tensor_files import E4M3

JOURNAL = "conversion.unfinished.json"
GATE = "model.layers.0.moe.gate_proj.weight"
SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


@pytest.fixture
def source(tmp_path):
    return files.write_small(tmp_path / "source")


@pytest.fixture
def expected(step5, source, tmp_path):
    step5("convert", "--model", source, "--out", tmp_path / "expected")
    return files.contents(tmp_path / "expected")


@pytest.fixture(params=["--out", "--in-place"])
def attempt(request, source, tmp_path):
    """Makes a fresh copy of the source, and gives the arguments and the folder of the result."""

    def prepare():
        model, out = tmp_path / "model", tmp_path / "out"
        for folder in (model, out):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(source, model)
        if request.param == "--in-place":
            return ["convert", "--model", model, "--in-place"], model
        return ["convert", "--model", model, "--out", out], out

    return prepare


def dequantized(tensors, name):
    w = tensors[name].astype(np.float32)
    if name + "_scale_inv" in tensors:
        scales = tensors[name + "_scale_inv"].repeat(128, 1).repeat(128, 2)
        w *= scales[:, : w.shape[1], : w.shape[2]]
    return w


def logits_hash(step5, model, scratch, *args):
    return step5("record", "--model", model, "--random-tokens", 6, "--out", scratch, *args).stdout


@pytest.mark.parametrize(("recipe", "count"), [("experts", 3), ("all", 27)])
def test_values_layout_and_error_report(step5, source, tmp_path, recipe, count):
    out = tmp_path / "out"
    done = step5("convert", "--model", source, "--out", out, "--recipe", recipe)
    warnings = done.stderr.splitlines()
    assert ["will not load" in line for line in warnings] == ([True] if recipe == "all" else [])
    before, after = files.load(source), files.load(out)
    shards = json.loads((out / "conversion.json").read_text())["shards"].values()
    reports = {tensor["name"]: tensor for shard in shards for tensor in shard["tensors"]}
    assert len(reports) == count and GATE in reports
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    assert (settings["quant_method"], settings["quant_algo"]) == ("modelopt", "NVFP4")
    for name, tensor in before.items():
        if name.endswith(".weight") and tensor.ndim > 1:
            ignored = any(fnmatch.fnmatch(name[:-7], glob) for glob in settings["ignore"])
            assert ignored == (name not in reports)

    for name, report in reports.items():
        w = dequantized(before, name)
        pair = {name, name.replace("gate_proj", "up_proj"), name.replace("up_proj", "gate_proj")}
        g = np.max([abs(dequantized(before, n)).max((-2, -1)) for n in pair], 0) / np.float32(2688)
        assert np.array_equal(after.pop(name + "_scale_2"), g)
        assert np.array_equal(after.pop(name[:-6] + "input_scale"), np.ones_like(g))
        g = np.array(g)[..., None, None]
        largest = abs(w).reshape(*w.shape[:-1], -1, 16).max(-1)
        s = (largest / (6 * g)).clip(2**-9, 448).astype(E4M3)
        assert np.array_equal(after.pop(name + "_scale"), s)
        s = s.astype(np.float32).repeat(16, -1)
        codes = abs(w / (s * g)).clip(0, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        nibbles = codes | (w < 0) << 3
        assert np.array_equal(after.pop(name), nibbles[..., ::2] | nibbles[..., 1::2] << 4)
        error = abs(w) - SIZES[codes] * s * g
        assert report["largest_error"] == abs(error).max()
        relative = np.linalg.norm(error.astype(float)) / np.linalg.norm(w.astype(float))
        assert report["relative_error"] == pytest.approx(relative, 1e-9)
        assert name in done.stdout

    kept = {n: t for n, t in before.items() if n.removesuffix("_scale_inv") not in reports}
    assert {n: (t.shape, t.tobytes()) for n, t in after.items()} == {
        n: (t.shape, t.tobytes()) for n, t in kept.items()
    }


def test_a_synthetic_model_converts_like_its_folder_and_runs(step5, mini_folder, tmp_path):
    generated, written, trace = tmp_path / "generated", tmp_path / "written", tmp_path / "trace"
    step5("convert", "--model", "synth:mini", "--out", generated, "--recipe", "all")
    step5("convert", "--model", mini_folder, "--out", written, "--recipe", "all", "--threads", 1)
    assert (generated / "tokenizer.json").read_text() == (written / "tokenizer.json").read_text()
    on_scalar = logits_hash(step5, generated, trace, "--backend", "scalar")
    assert on_scalar == logits_hash(step5, written, trace, "--prefill", 3)
    assert step5.check(trace, model=generated)["verdict"] == "exact"


def test_other_files_and_unlisted_tensors_are_carried_over(step5, source, tmp_path):
    for name in ("tokenizer.json", "assets/logo.png", "extra.safetensors", ".git/HEAD"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    files.edit_json(source / files.INDEX, lambda i: i["weight_map"].pop("vision_model.scalar"))
    out = source / "inside"
    assert ".git was not carried over" in step5("convert", "--model", source, "--out", out).stderr
    for name in ("tokenizer.json", "assets/logo.png", "extra.safetensors"):
        assert (out / name).read_text() == name
    assert not (out / "inside").exists()
    assert any(b"vision_model.scalar" in p.read_bytes() for p in out.glob("model-*"))


def test_killed_at_any_moment_it_resumes_to_the_same_bytes(step5, attempt, expected):
    arguments, out = attempt()
    start = time.monotonic()
    step5(*arguments)
    duration = time.monotonic() - start
    chance = random.Random(1)
    for _ in range(6):
        arguments, out = attempt()
        for _ in range(2):
            with subprocess.Popen([step5.program, *arguments], stdout=subprocess.DEVNULL) as run:
                time.sleep(chance.uniform(0, duration))
                run.kill()
        step5(*arguments)
        assert files.contents(out) == expected


def test_out_of_space_it_loses_nothing(step5, attempt, expected):
    arguments, out = attempt()
    sizes = sorted(len(data) for name, data in expected.items() if name.suffix == ".safetensors")
    for limit in (100, sizes[1], sizes[-1] - 1):

        def shrink(limit=limit):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        assert "cannot write" in step5.refusal(*arguments, status=3, preexec_fn=shrink)
    step5(*arguments)
    assert files.contents(out) == expected


def test_free_space_is_checked_first(step5, tmp_path, request):
    config = files.small_config(hidden=2**17, width=2**17)
    config["text_config"]["moe_num_experts"] = 128
    config["text_config"]["moe_layer_list"] = [1]
    huge = files.write(tmp_path / "huge", config, files.specs_of(config))
    request.addfinalizer(lambda: shutil.rmtree(huge))  # sparse, but terabytes to a backup
    if shutil.disk_usage(tmp_path).free > 3e12:
        pytest.skip("this disk has room for the conversion")
    assert "MB free" in step5.refusal("convert", "--model", huge, "--out", tmp_path / "o", status=3)
    assert not (tmp_path / "o").exists()


def test_a_damaged_result_is_made_again_or_refused(step5, source, expected, tmp_path):
    def damage(folder):
        shard = next(folder.glob("model-nvfp4-00003-*"))
        shard.write_bytes(shard.read_bytes()[:-1] + b"?")
        return shard.name

    out = tmp_path / "expected"
    damage(out)
    assert "6 from an earlier run" in step5("convert", "--model", source, "--out", out).stdout
    assert files.contents(out) == expected
    assert damage(out) in step5.refusal("convert", "--model", out, "--in-place")


def test_a_late_nan_stops_it_until_the_shard_is_replaced(step5, source, expected, tmp_path):
    shard_of = files.weight_map(source)
    stacks = [GATE, GATE.replace("gate", "up"), GATE.replace("gate", "down")]
    name = max(stacks, key=shard_of.get)

    def spoil(values):
        values[name][2, 5, 7] = np.nan

    model = files.write_small(tmp_path / "model", spoil)
    line = step5.refusal("convert", "--model", model, "--in-place")
    assert f"{shard_of[name]}: tensor {name} has NaN in row 5 of expert 2" in line
    shutil.copy(source / shard_of[name], model)
    step5("convert", "--model", model, "--in-place")
    assert files.contents(model) == expected


def cut_shard(folder):
    os.truncate(folder / "model-6.safetensors", 3000)
    return "model-6.safetensors: is truncated"


def garble_shard(folder):
    with (folder / "model-6.safetensors").open("r+b") as file:
        file.seek(8)
        file.write(b"\0\0")
    return "model-6.safetensors: expected JSON"


def lose_shard(folder):
    (folder / "model-6.safetensors").unlink()
    return "model-6.safetensors: is missing"


def nan_scale(folder):
    def spoil(values):
        values[GATE + "_scale_inv"][1, 1, 0] = np.nan

    shutil.rmtree(folder)
    files.write_small(folder, spoil)
    return f"{GATE}_scale_inv has NaN in row 1 of expert 1"


def point_outside(folder):
    outside = {"vision_model.scalar": "../source/model-0.safetensors"}
    files.edit_json(folder / files.INDEX, lambda index: index["weight_map"].update(outside))
    return 'vision_model.scalar is "../source/model-0.safetensors", expected a file inside'


def odd_width(folder):
    shutil.rmtree(folder)
    files.write_small(folder, config=files.small_config(width=24))
    return "down_proj.weight has 24 inputs, expected a multiple of 16"


@pytest.mark.parametrize(
    "spoil", [cut_shard, garble_shard, lose_shard, nan_scale, point_outside, odd_width]
)
def test_a_bad_source_is_refused_before_anything_changes(step5, attempt, tmp_path, spoil):
    arguments, _ = attempt()
    message = spoil(tmp_path / "model")
    before = files.contents(tmp_path)
    assert message in step5.refusal(*arguments)
    assert files.contents(tmp_path) == before


def test_folders_that_are_not_its_own_are_left_alone(step5, source, expected, tmp_path):
    out, other = tmp_path / "expected", files.write_small(tmp_path / "other", seed=2)
    linked = tmp_path / "linked"
    shutil.copytree(source, linked, copy_function=os.symlink)
    before = files.contents(tmp_path)
    for model, arguments, message in [
        (source, [], "either --out DIR or --in-place"),
        (source, ["--out", source], "is the source itself"),
        (source, ["--out", other], "expected a new or empty folder"),
        (source, ["--out", out, "--recipe", "all"], "with the recipe experts"),
        (other, ["--out", out], "conversion of another checkpoint"),
        (out, ["--out", tmp_path / "twice"], "already has NVFP4"),
        (linked, ["--in-place"], "is a link"),
        ("synth:mini", ["--in-place"], "is not a folder"),
    ]:
        assert message in step5.refusal("convert", "--model", model, *arguments)
    lock = os.open(source, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    assert "another conversion" in step5.refusal("convert", "--model", source, "--in-place")
    os.close(lock)
    assert files.contents(tmp_path) == before


def test_a_terminal_is_shown_an_eta(step5, source, tmp_path):
    reader, terminal = pty.openpty()
    command = [step5.program, "convert", "--model", source, "--out", tmp_path / "out"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert b"ETA" in os.read(reader, 4096)
    os.close(reader)
    os.close(terminal)


def test_folders_of_format_version_1_still_open_and_resume(step5, tmp_path):
    finished, trace = SAMPLES / "nvfp4-v1", tmp_path / "trace"
    assert logits_hash(step5, finished, trace) == "logits_hash = f48bde602a22363a\n"
    folder = shutil.copytree(SAMPLES / "nvfp4-v1-unfinished", tmp_path / "model")
    refusal = step5.refusal("record", "--model", folder, "--random-tokens", 1, "--out", trace)
    assert "partly converted" in refusal
    journal = (folder / JOURNAL).read_text()
    (folder / JOURNAL).write_text(journal.replace("hidden_size", "size"))
    assert f"{JOURNAL}: replaced.config" in step5.refusal(
        "convert", "--model", folder, "--in-place"
    )
    (folder / JOURNAL).write_text(journal)
    for reused in (1, 2):
        done = step5("convert", "--model", folder, "--in-place", "--recipe", "all")
        assert f"({reused} from an earlier run)" in done.stdout
        assert files.contents(folder) == files.contents(finished)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("conversion.json", '"version": 1', '"version": 2', "version is 2"),
        ("config.json", '"NVFP4"', '"NVFP4_AWQ"', "quant_algo"),
        ("hf_quant_config.json", '"group_size": 16', '"group_size": 32', "group_size is 32"),
        (files.INDEX, f"{GATE}_scale_2", "renamed", f"{GATE}_scale_2 is missing"),
    ],
)
def test_settings_that_are_not_understood_are_refused(step5, tmp_path, file, old, new, message):
    folder = shutil.copytree(SAMPLES / "nvfp4-v1", tmp_path / "model")
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    command = ["record", "--random-tokens", 1, "--out", tmp_path / "trace"]
    if file == "conversion.json":
        command = ["convert", "--in-place"]
    assert message in step5.refusal(*command, "--model", folder)
