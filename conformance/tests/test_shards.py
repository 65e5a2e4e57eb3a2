"""`check --shard` and `merge` against a single run."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from numpy_port import Port

TOKENS = np.random.default_rng(3).integers(0, 128896, 32)


@pytest.fixture(scope="module")
def correct(mini_folder):
    return Port(mini_folder).run(TOKENS)


def with_faults(taps):
    taps = {name: value.copy() for name, value in taps.items()}
    taps["layers.0.attn_heads"][:, 5] = 0
    for layer in (3, 6):
        taps[f"layers.{layer}.router_weights"] *= 3
        taps[f"layers.{layer}.shared_act"][9, 3] = np.nan
    return taps


def outputs_only(taps):
    return {name: value for name, value in taps.items() if name.endswith(("tokens", ".out"))}


def run_shards(step5, trace, count, model="synth:mini"):
    parts = [trace.parent / f"part-{index}.json" for index in range(count)]
    for index, part in enumerate(parts):
        options = ["--model", model, trace, "--shard", f"{index}/{count}", "--json", part]
        assert subprocess.run([step5.program, "check", *options], check=False).returncode < 2
    return parts


@pytest.mark.parametrize(
    ("change", "count", "status"), [(dict, 3, 0), (with_faults, 2, 1), (outputs_only, 10, 0)]
)
def test_merged_shards_give_the_report_of_one_run(step5, correct, save, change, count, status):
    trace = save(change(correct))
    merged = step5(
        "merge", *reversed(run_shards(step5, trace, count)), "--json", "-", status=status
    )
    assert json.loads(merged.stdout) == step5.check(trace, status=status)


def test_a_shard_needs_only_its_own_layers(step5, own_taps, save, mini_folder, tmp_path):
    options = [save(own_taps), "--shard", "2/4"]
    needed = step5("check", "--model", mini_folder, *options, "--list-weights").stdout.split()
    layers = {name.split(".")[2] for name in needed}
    index = json.loads((mini_folder / "model.safetensors.index.json").read_text())["weight_map"]
    files = {file for name, file in index.items() if set(name.split(".")) & layers}
    absent = set(index.values()) - files
    assert absent
    folder = shutil.copytree(mini_folder, tmp_path / "part", ignore=lambda *_: absent)
    assert step5.check(*options, model=folder)["verdict"] == "exact"
    line = step5.refusal("check", "--model", folder, options[0], "--shard", "0/4")
    assert any(file in line for file in absent)


def test_shards_that_do_not_add_up_are_refused(step5, own_taps, save, tmp_path):
    trace = save(outputs_only(own_taps))
    first, second, third = run_shards(step5, trace, 3)
    assert "shard 1 of 3 is missing" in step5.refusal("merge", first, third)
    assert "repeats shard 0" in step5.refusal("merge", first, first, second, third)
    stale = shutil.copy(third, tmp_path / "stale.json")
    own_taps["layers.7.out"][-1, 0] += 1
    run_shards(step5, save(outputs_only(own_taps)), 3)
    assert "from another check" in step5.refusal("merge", first, second, stale)
    for bad in ("3/3", "1", "a/2", "-1/2"):
        line = step5.refusal("check", "--model", "synth:mini", trace, f"--shard={bad}")
        assert "expected I/N" in line


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "5"},
        {"PMI_RANK": "2", "PMI_SIZE": "5", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
        {"PMIX_RANK": "2", "PMIX_SIZE": "5"},
    ],
    ids=["Slurm", "MPICH inside Slurm", "PMIx"],
)
def test_the_rank_comes_from_the_launcher(step5, own_trace, tmp_path, variables):
    options = ["--model", "synth:mini", own_trace, "--shard", "auto"]
    environment = os.environ | variables
    step5("check", *options, "--json", tmp_path / "{shard}.json", env=environment)
    shard = json.loads((tmp_path / "2.json").read_text())["shard"]
    assert (shard["index"], shard["count"]) == (2, 5)
    assert "{shard}" in step5.refusal("check", *options)


def test_a_rank_without_a_count_is_refused(step5, own_trace):
    options = "--model", "synth:mini", own_trace, "--shard", "auto"
    line = step5.refusal("check", *options, env=os.environ | {"PMIX_RANK": "1"})
    assert "found PMIX_RANK but not the number of ranks" in line


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
def test_the_rank_comes_from_mpirun(step5, correct, save, tmp_path):
    trace = save(with_faults(correct))
    launch = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3", step5.program, "check"]
    options = ["--model", "synth:mini", trace, "--shard", "auto", "--json", "part-{shard}.json"]
    subprocess.run([*launch, *options], cwd=tmp_path, check=True, timeout=300)
    merged = step5("merge", *tmp_path.glob("part-*.json"), status=1)
    assert merged.stdout == step5("check", "--model", "synth:mini", trace, status=1).stdout
