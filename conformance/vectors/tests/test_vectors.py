"""`vectors` and `check-op`, with kernels in another language."""

import json
import shutil

import numpy as np
import numpy_kernels
import pytest
import tensor_files
from numpy_kernels import arguments, cases_in
from tensor_files import BF16


def answer(folder, outputs, kernel=numpy_kernels.run):
    for case in cases_in(folder):
        (outputs / case["id"]).mkdir(parents=True, exist_ok=True)
        np.save(outputs / case["id"] / "output.npy", kernel(folder, case))
    return outputs


def report_of(step5, *args, status=0):
    return json.loads(step5("check-op", *args, "--json", "-", status=status).stdout)


@pytest.fixture
def swiglu(step5, tmp_path):
    step5("vectors", "swiglu", "--size", "small", "--out", tmp_path / "v")
    return tmp_path / "v"


@pytest.mark.parametrize(
    "options",
    [
        ["--size", "quick"],
        ["--size", "small", "--seed", 2, "--raw"],
        ["--model", "synth:mini:head_dim=64:region_block_size=4:topk=3:moe_intermediate_size=80"],
    ],
)
def test_foreign_kernels_pass_every_op(step5, tmp_path, options):
    step5("vectors", "all", *options, "--no-expected", "--out", tmp_path / "v")
    assert not list(tmp_path.rglob("expected*"))
    report = report_of(step5, tmp_path / "v", answer(tmp_path / "v", tmp_path / "out"))
    assert (report["verdict"], report["first"], report["passed"]) == ("conformant", None, True)
    assert len({case["op"] for case in report["cases"]}) == 21


@pytest.mark.parametrize("options", [[], ["--size", "small", "--raw"]])
def test_foreign_kernels_pass_the_ops_that_must_be_named(step5, tmp_path, options):
    step5("vectors", "rope-table,nvfp4-*", *options, "--no-expected", "--out", tmp_path / "v")
    report = report_of(step5, tmp_path / "v", answer(tmp_path / "v", tmp_path / "out"))
    assert len({case["op"] for case in report["cases"]}) == 3
    assert "nvfp4" not in step5("vectors", "*/small/*", "--list").stdout


def test_a_rope_table_for_another_position_is_wrong(step5, tmp_path):
    def late(folder, case):
        given = arguments(folder, case)
        return numpy_kernels.rope_table(**given | {"positions": given["positions"] + 1})

    step5("vectors", "rope-table", "--out", tmp_path / "v")
    report = report_of(
        step5, tmp_path / "v", answer(tmp_path / "v", tmp_path / "o", late), status=1
    )
    assert {case["verdict"] for case in report["cases"]} == {"wrong"}


def test_the_expected_outputs_are_exact_but_are_no_answer(step5, swiglu):
    report = report_of(step5, swiglu, "--require", "approximate", status=1)
    assert {case["status"] for case in report["cases"]} == {"missing"}
    for path in swiglu.rglob("expected.safetensors"):
        shutil.copy(path, path.with_name("output.safetensors"))
    assert report_of(step5, swiglu, "--require", "exact")["verdict"] == "exact"

    (swiglu / "swiglu/small/clamps/output.safetensors").unlink()
    assert "2 exact, 1 missing" in step5("check-op", swiglu, status=1).stdout
    assert "skipped 2" in step5("check-op", swiglu, "--cases", "*/*/typical").stderr


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_raw_outputs_are_told_apart_by_their_size(step5, swiglu, dtype):
    for case in cases_in(swiglu):
        numpy_kernels.run(swiglu, case).astype(dtype).tofile(swiglu / case["id"] / "output.bin")
    step5("check-op", swiglu)


def test_a_fault_is_named_and_a_lost_rounding_is_approximate(step5, swiglu, tmp_path):
    def unclamped(folder, case):
        return numpy_kernels.swiglu(**arguments(folder, case) | {"limit": np.inf})

    def unrounded(folder, case):
        given = arguments(folder, case)
        silu = given["gate"] * numpy_kernels.sigmoid(given["gate"])
        return np.minimum(silu, 7) * given["up"].clip(-7, 7)

    first = report_of(step5, swiglu, answer(swiglu, tmp_path / "a", unclamped), status=1)["first"]
    assert (first["verdict"], first["cause"]) == ("wrong", "swiglu-no-clamp")
    outputs = answer(swiglu, tmp_path / "b", unrounded)
    assert report_of(step5, swiglu, outputs, status=1)["first"]["cause"] == "activations-fp32"
    step5("check-op", swiglu, outputs, "--require", "approximate")


def test_an_unusable_output_is_refused_by_name(step5, swiglu):
    answer(swiglu, swiglu)
    path = swiglu / "swiglu/small/typical/output.npy"
    good = np.load(path)
    for bad, message in [
        (good.T, "looks transposed"),
        (good[1:], "expected BF16 [5, 512]"),
        (good.astype(np.int32), "another float type"),
    ]:
        np.save(path, bad)
        refusal = step5.refusal("check-op", swiglu)
        assert message in refusal
        assert str(path) in refusal
    np.save(path, np.asfortranarray(good.astype(">f8")))
    step5("check-op", swiglu)
    path.write_bytes(path.read_bytes()[:-1])
    assert "bytes of data" in step5.refusal("check-op", swiglu)
    tensor_files.save({"output": good}, path.with_suffix(".safetensors"))
    assert "expected one output" in step5.refusal("check-op", swiglu)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=2), "a later step5"),
        (lambda m: m.update(cases=[]), "at least one case"),
        (lambda m: m["cases"][0].update(id="../elsewhere"), "a path inside the folder"),
        (lambda m: m["cases"][0]["inputs"]["up"].update(shape=[1, 2]), "as in the manifest"),
        (lambda m: m["cases"][0]["settings"].clear(), "setting limit is missing"),
    ],
)
def test_a_broken_manifest_is_refused(step5, swiglu, change, message):
    manifest = json.loads((swiglu / "manifest.json").read_text())
    change(manifest)
    (swiglu / "manifest.json").write_text(json.dumps(manifest))
    assert message in step5.refusal("check-op", swiglu)


def test_bad_requests_are_refused_and_other_files_are_kept(step5, tmp_path):
    assert "swiglu" in step5.refusal("vectors", "swishglu", "--out", tmp_path / "v")
    assert "expected quick" in step5.refusal("vectors", "add", "--size", "big", "--list")
    assert "no manifest.json" in step5.refusal("check-op", tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert "holds other files" in step5.refusal("vectors", "add", "--out", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_profile_declares_what_a_kernel_does_and_no_more(step5, tmp_path):
    folder, profile = tmp_path / "v", tmp_path / "profile.json"
    step5("vectors", "linear", "--size", "small", "--out", folder)
    profile.write_text(json.dumps({"product_inputs": {"all": "e4m3"}}))

    def kernel(folder, case, factor=1):
        given = arguments(folder, case)
        return numpy_kernels.linear(numpy_kernels.fp8(given["x"]) * factor, given["weight"])

    narrow = answer(folder, tmp_path / "narrow", kernel)
    assert report_of(step5, folder, narrow, status=1)["verdict"] != "conformant"
    assert report_of(step5, folder, narrow, "--profile", profile)["verdict"] == "conformant"
    plain = answer(folder, tmp_path / "plain")
    assert report_of(step5, folder, plain, "--profile", profile)["passed"]
    doubled = answer(folder, tmp_path / "doubled", lambda *case: kernel(*case, factor=2))
    assert report_of(step5, folder, doubled, "--profile", profile, status=1)["verdict"] == "wrong"


def test_an_output_that_is_stored_too_narrow_is_reported(step5, tmp_path):
    step5("vectors", "router-logits", "--size", "small", "--out", tmp_path)
    for path in tmp_path.rglob("expected.safetensors"):
        (expected,) = tensor_files.load(path).values()
        tensor_files.save({"output": expected.astype(BF16)}, path.with_name("output.safetensors"))
    report = report_of(step5, tmp_path, status=1)
    assert report["verdict"] == "approximate"
    assert "stored as BF16" in report["first"]["detail"]


def test_ties_in_no_order_get_one_cause_and_pass_when_declared(step5, tmp_path):
    def shuffled(folder, case):
        given = arguments(folder, case)
        scores, ids = given["scores"], numpy_kernels.run(folder, case)
        for row, group in np.ndindex(scores.shape[:2]):
            order = np.random.default_rng(row).permutation(given["positions"][row] // 8)
            best = order[np.argsort(-scores[row, group, order], kind="stable")][: given["topk"]]
            ids[row, group] = np.pad(best, (0, ids.shape[2] - len(best)), constant_values=-1)
        return ids

    step5("vectors", "select-regions", "--size", "small", "--out", tmp_path / "v")
    folders = tmp_path / "v", answer(tmp_path / "v", tmp_path / "out", shuffled)
    cases = report_of(step5, *folders, status=1)["cases"]
    outcomes = {(case["verdict"], case["cause"]) for case in cases}
    assert outcomes == {("exact", None), ("wrong", "regions-tie-order")}
    assert report_of(step5, *folders, "--profile", "sglang")["passed"]
