"""`record` and `check` on models that do not fit in memory, and with --resume."""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import tensor_files
from support import SAMPLES

JOURNAL = "step5-progress.json"
SETTINGS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "vocab_size": 64,
    "head_dim": 16,
    "num_attention_heads": 2,
    "moe_intermediate_size": 16,
    "share_expert_dim": 16,
    "moe_num_experts": 4,
    "moe_top_k": 2,
    "proxy_dim": 32,
    "sparse_indexer_num_heads": 2,
    "topk": 2,
}
MODEL = "synth:mini:1:" + ":".join(f"{key}={value}" for key, value in SETTINGS.items())
RECORD = ["record", "--model", MODEL, "--random-tokens", 40, "--prefill", 36, "--chunk", 16]


def outputs(folder):
    return ["--out", folder / "run.safetensors", "--digest", folder / "run.json"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def with_room(limit):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))


def state(progress):
    return json.loads((progress / JOURNAL).read_text())["state"]


def kill_once_it_saves(step5, arguments, progress, delay):
    """Kills the run `delay` seconds after it has added to the progress, unless it ends first."""

    def saved():
        try:
            return (progress / JOURNAL).read_bytes()
        except FileNotFoundError:
            return None

    before = saved()
    command = [step5.program, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None and saved() == before:
            time.sleep(0.0005)
        time.sleep(delay)
        run.kill()


@pytest.fixture(scope="module")
def whole(step5, tmp_path_factory):
    """The folder and the output of a recording that was never stopped."""
    folder = tmp_path_factory.mktemp("whole")
    return folder, step5(*RECORD, *outputs(folder)).stdout


@pytest.fixture
def stopped(step5, whole, tmp_path):
    """The arguments of a recording that ran out of space in its last layers."""
    arguments = [*RECORD, *outputs(tmp_path), "--resume", tmp_path / "progress"]
    room = with_room((whole[0] / "run.safetensors").stat().st_size - 1)
    assert "cannot write" in step5.refusal(*arguments, status=3, preexec_fn=room)
    assert os.listdir(tmp_path) == ["progress"]
    assert state(tmp_path / "progress")["layers"] > 0
    return arguments


def test_a_recording_killed_at_any_moment_resumes_to_the_same_bytes(step5, whole, tmp_path):
    chance = random.Random(1)
    resumed = 0
    for attempt in range(8):
        folder = tmp_path / str(attempt)
        folder.mkdir()
        arguments = [*RECORD, *outputs(folder), "--resume", folder / "progress"]
        for _ in range(2):
            kill_once_it_saves(step5, arguments, folder / "progress", chance.uniform(0, 0.02))
            for name, data in contents(whole[0]).items():
                assert not (folder / name).exists() or (folder / name).read_bytes() == data
        done = step5(*arguments)
        resumed += "Resuming after" in done.stderr
        assert done.stdout == whole[1]
        kept = {name: data for name, data in contents(folder).items() if "partial" not in name}
        assert kept == contents(whole[0])
    assert resumed > 0


def test_out_of_space_a_recording_loses_nothing(step5, whole, stopped, tmp_path):
    done = step5(*stopped)
    assert "Resuming after" in done.stderr
    assert (done.stdout, contents(tmp_path)) == (whole[1], contents(whole[0]))


def test_the_passes_and_the_back_end_may_change(step5, whole, stopped, tmp_path):
    step5(*RECORD[:5], *stopped[len(RECORD) :], "--backend", "scalar")
    assert contents(tmp_path)["run.safetensors"] == contents(whole[0])["run.safetensors"]


@pytest.mark.parametrize(
    ("old", "new", "term"),
    [
        (MODEL, MODEL.replace(":1:", ":2:"), "model"),
        (MODEL, MODEL + ":sliding_window=9", "model"),
        (40, 41, "tokens"),
        ("--chunk", "--rows", "selection"),
    ],
)
def test_another_recording_is_refused_by_name(step5, stopped, tmp_path, old, new, term):
    before = contents(tmp_path / "progress")
    assert f"differs in its {term}" in step5.refusal(*(new if a == old else a for a in stopped))
    assert contents(tmp_path / "progress") == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"arithmetic": "1"', '"arithmetic": "2"', "differs in its arithmetic"),
        ('"command": "record"', '"command": "check"', "differs in its command"),
        ('"version": 1', '"version": 2', "a later step5"),
        ('"layers.0.q_proj"', '"layers.0.regions"', "is damaged"),
        ('"checksum"', '"checksun"', "is unknown"),
    ],
)
def test_foreign_progress_is_refused(step5, stopped, tmp_path, old, new, message):
    journal = tmp_path / "progress" / JOURNAL
    journal.write_text(journal.read_text().replace(old, new))
    assert message in step5.refusal(*stopped)


@pytest.mark.parametrize("pattern", ["*.trace", "*.residual-*"])
def test_damaged_progress_is_refused(step5, stopped, tmp_path, pattern):
    (file,) = (tmp_path / "progress").glob(pattern)
    os.truncate(file, file.stat().st_size // 2)
    message = step5.refusal(*stopped)
    assert file.name in message
    assert "is damaged" in message


def test_a_draft_that_has_grown_is_refused(step5, whole, stopped, tmp_path):
    size = (whole[0] / "run.safetensors").stat().st_size
    os.truncate(tmp_path / "progress/step5-progress.trace", size + 1)
    assert "is damaged" in step5.refusal(*stopped)


def test_a_change_anywhere_in_a_small_tensor_is_seen(step5, tmp_path):
    model = tmp_path / "model"
    step5("synth", "mini", *(f"--set={k}={v}" for k, v in SETTINGS.items()), "--out", model)
    record = ["record", "--model", model, "--random-tokens", 40, *outputs(tmp_path)]
    record += ["--resume", tmp_path / "progress"]
    step5(*record)
    room = with_room((tmp_path / "run.safetensors").stat().st_size - 1)
    step5.refusal(*record, status=3, preexec_fn=room)

    (shard,) = model.glob("*.safetensors")
    data = bytearray(shard.read_bytes())
    data_start = 8 + int.from_bytes(data[:8], "little")
    begin, end = json.loads(data[8:data_start])["model.embed_tokens.weight"]["data_offsets"]
    data[data_start + begin + (end - begin) // 4] ^= 1
    shard.write_bytes(data)
    assert "differs in its small tensors" in step5.refusal(*record)


def test_a_folder_with_other_files_is_left_alone(step5, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "holds notes" in step5.refusal(*RECORD, *outputs(tmp_path), "--resume", tmp_path)
    assert contents(tmp_path) == {"notes": b"mine"}


def test_a_trace_may_go_to_a_pipe(step5, whole, tmp_path):
    command = [step5.program, *map(str, RECORD), "--out", "/dev/stderr", "--resume", tmp_path]
    trace = subprocess.run(command, capture_output=True, check=True).stderr
    assert trace == contents(whole[0])["run.safetensors"]


def nearly_exact(taps):
    taps["layers.2.out"][3, 5] = np.nextafter(taps["layers.2.out"][3, 5], np.float32(9))
    return taps


def with_faults(taps):
    for layer in (3, 6):
        taps[f"layers.{layer}.router_weights"] *= 3
        taps[f"layers.{layer}.shared_act"][9, 3] = np.nan
        taps[f"layers.{layer}.attn_gated"] = taps[f"layers.{layer}.attn_heads"]
    return taps


def wrong_across_gaps(taps):
    kept = {name: value for name, value in taps.items() if name.endswith((".out", "_residual"))}
    return {"tokens": taps["tokens"], **{name: value[:, ::-1] for name, value in kept.items()}}


@pytest.mark.parametrize(
    ("change", "status"), [(nearly_exact, 0), (with_faults, 1), (wrong_across_gaps, 1)]
)
def test_a_killed_check_resumes_to_the_same_reports(step5, whole, save, tmp_path, change, status):
    trace = save(change(tensor_files.load(whole[0] / "run.safetensors")))
    report, progress = tmp_path / "report.json", tmp_path / "progress"
    arguments = ["check", "--model", MODEL, trace, "--verbose", "--json", report]
    expected = step5(*arguments, status=status).stdout, report.read_text()

    arguments += ["--resume", progress]
    chance = random.Random(2)
    resumed = 0
    for kills in (1, 3, 6):
        for _ in range(kills):
            kill_once_it_saves(step5, arguments, progress, chance.uniform(0, 0.002))
        done = step5(*arguments, status=status)
        resumed += "Resuming after" in done.stderr
        assert (done.stdout, report.read_text()) == expected
        assert not progress.exists()
    assert resumed > 0


def test_another_check_is_refused_by_name(step5, whole, save, tmp_path):
    taps = tensor_files.load(whole[0] / "run.safetensors")
    arguments = ["check", "--model", MODEL, save(taps), "--resume", tmp_path / "progress"]
    step5.refusal(*arguments, status=3, preexec_fn=with_room(40_000))
    (tmp_path / "profile.json").write_text('{"accept": ["window-off-by-one"]}')
    for option, term in [
        (["--no-gaps"], "selection"),
        (["--layers", "0-3"], "selection"),
        (["--profile", tmp_path / "profile.json"], "profile"),
    ]:
        assert f"differs in its {term}" in step5.refusal(*arguments, *option)
    save(nearly_exact(taps))
    assert "differs in its trace" in step5.refusal(*arguments)


def test_the_stored_samples_still_resume(step5, tmp_path):
    shutil.copytree(SAMPLES / "progress-v1", tmp_path, dirs_exist_ok=True)
    trace = tmp_path / "run.safetensors"
    record = ["record", "--model", MODEL, "--random-tokens", 9, "--taps", "out,g_proj", "--out"]
    assert "Resuming" in step5(*record, trace, "--resume", tmp_path / "record").stderr
    step5(*record, tmp_path / "fresh")
    assert trace.read_bytes() == (tmp_path / "fresh").read_bytes()

    check = ["check", "--model", MODEL, trace, "--json", "-"]
    done = step5(*check, "--resume", tmp_path / "check")
    assert "Resuming" in done.stderr
    assert json.loads(done.stdout)["taps"] == json.loads(step5(*check).stdout)["taps"]


@pytest.mark.parametrize(
    ("command", "old", "new", "message"),
    [
        ("check", '"next": 18', '"next": 98', "next is 98, expected an integer from 18 to 18"),
        ("check", '"layers.0.g_proj"', '"layers.7.g_proj"', "the model's taps, in order"),
        ("record", '"layers.0.g_proj"', '"layers.0.q_proj"', "other taps"),
        ("record", '"taps_with_nan": []', '"taps_with_nan": ["x"]', "one of the taps"),
    ],
)
def test_a_journal_without_a_checksum_must_agree_with_itself(
    step5, tmp_path, command, old, new, message
):
    progress = shutil.copytree(SAMPLES / "progress-v1" / command, tmp_path / "progress")
    (progress / JOURNAL).write_text((progress / JOURNAL).read_text().replace(old, new))
    trace = tmp_path / "run.safetensors"
    arguments = ["record", "--model", MODEL, "--random-tokens", 9, "--taps", "out,g_proj"]
    arguments += ["--out", trace]
    if command == "check":
        step5(*arguments)
        arguments = ["check", "--model", MODEL, trace]
    assert message in step5.refusal(*arguments, "--resume", progress)


def test_each_back_end_gives_the_same_report(step5, whole, save):
    trace = save(nearly_exact(tensor_files.load(whole[0] / "run.safetensors")))
    expected = step5.check(trace, model=MODEL)
    assert step5.check(trace, "--backend", "scalar", model=MODEL) == expected
    command = [step5.program, "check", "--model", MODEL, trace, "--backend", "cuda", "--json", "-"]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode == 3 and b"cannot replay" not in done.stderr:
        pytest.skip("the cuda back end is not available")
    assert json.loads(done.stdout) == expected


def peak_megabytes(step5, *arguments):
    """Through a small process, since a child's peak starts at the size of its parent."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-S", "-c", script, step5.program, *map(str, arguments)]
    return int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1]) / 1024


def test_memory_does_not_grow_with_the_layers(step5, tmp_path):
    peaks, sizes = [], []
    for layers in (8, 32):
        model, trace = tmp_path / str(layers), tmp_path / f"{layers}.safetensors"
        settings = ["--set", f"num_hidden_layers={layers}", "--set", "vocab_size=64"]
        step5("synth", "mini", *settings, "--out", model)
        record = ["record", "--model", model, "--random-tokens", 16, "--out", trace]
        check = ["check", "--model", model, trace, "--require", "exact"]
        peaks.append(np.array([peak_megabytes(step5, *record), peak_megabytes(step5, *check)]))
        sizes.append(sum(file.stat().st_size for file in model.iterdir()) / 2**20)
    assert max(peaks[1] - peaks[0]) < (sizes[1] - sizes[0]) / 5
