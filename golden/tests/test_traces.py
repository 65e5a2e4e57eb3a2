"""The trace format: the many ways to write one, and the ways to get it wrong."""

import numpy as np
import pytest


def layer(taps, number):
    wanted = (f"layers.{number}.", f"layers.{number - 1}.out", "tokens")
    return {name: value for name, value in taps.items() if name.startswith(wanted)}


def test_own_traces_are_exact(step5, own_trace):
    report = step5.check(own_trace, "--require", "exact")
    assert (report["verdict"], report["first"], len(report["taps"])) == ("exact", None, 193)


@pytest.mark.parametrize(
    "selection",
    [("--taps", "logits"), ("--taps", "layers.3.expert_*,*.regions"), ("--rows", "0,7,41-42")],
)
def test_any_selection_of_an_own_run_is_exact(step5, tmp_path, selection):
    trace = tmp_path / "some.safetensors"
    step5("record", "--model", "synth:mini", "--random-tokens", 44, "--out", trace, *selection)
    assert step5.check(trace)["verdict"] == "exact"


def test_other_types_axes_and_padding_mean_the_same(step5, own_taps, save):
    taps = layer(own_taps, 3)
    for name, value in taps.items():
        if value.dtype != np.int32:
            taps[name] = value.astype(np.float64)[None]
    taps["layers.3.q_proj"] = taps["layers.3.q_proj"].ravel()
    taps["layers.3.router_ids"] = taps["layers.3.router_ids"].astype(np.uint8)
    taps["layers.3.summaries"] = np.vstack([taps["layers.3.summaries"][0], np.full(256, np.nan)])
    scores = np.pad(taps["layers.3.region_scores"][0], ((0, 0), (0, 0), (0, 3)))
    taps["layers.3.region_scores"] = np.where(scores == 0, -0.0, scores)
    taps["layers.3.region_scores"][:8] = -np.inf
    packed = taps.pop("layers.3.regions")
    taps["layers.3.region_ids"] = np.where(packed < 0, -1, packed & 0xFFFFFF)[..., ::-1].astype(
        np.uint16
    )
    taps["logits"] = np.append(own_taps["logits"].astype(np.float32), [np.nan] * 128)
    assert step5.check(save(taps))["verdict"] == "exact"


def test_a_folder_with_unsorted_positions_is_one_trace(step5, own_taps, save, tmp_path):
    out = own_taps["layers.0.out"]
    rows = np.array([30, 2, 17])
    save({"tokens": own_taps["tokens"], "layers.0.out": out[-1]}, "run/last.safetensors")
    save({"positions": rows, "layers.0.out": out[rows]}, "run/some.safetensors")
    save(
        {"layers.0.out.positions": rows + 1, "layers.0.out": out[rows + 1]}, "run/more.safetensors"
    )
    report = step5.check(tmp_path / "run")
    assert (report["verdict"], report["taps"][0]["rows"]) == ("exact", 7)

    save({"positions": rows[:1], "layers.0.out": out[30]}, "run/again.safetensors")
    assert "position 30 a second time" in step5.refusal(
        "check", "--model", "synth:mini", tmp_path / "run"
    )


def test_a_wrong_token_count_in_a_packed_region_is_wrong(step5, own_taps, save):
    own_taps["layers.3.regions"][20, 1, 0] -= 1 << 24
    first = step5.check(save(layer(own_taps, 3)), "--layers", 3, status=1)["first"]
    assert (first["tap"], first["position"]) == ("layers.3.regions", 20)


def test_an_unknown_name_gets_the_nearest_valid_one(step5, own_taps, save):
    taps = {
        "tokens": own_taps["tokens"],
        "embed": own_taps["embed"],
        "layers.2.atn_out": own_taps["embed"],
    }
    assert (
        "nearest valid name is layers.2.attn_out"
        in step5("check", "--model", "synth:mini", save(taps)).stderr
    )


def test_a_transposed_tap_with_fitting_axes_is_told_by_its_values(step5, own_taps, save):
    taps = {"tokens": own_taps["tokens"][:8], "layers.0.g_proj": own_taps["layers.0.g_proj"][:8].T}
    assert "transposed" in " ".join(step5.check(save(taps), status=1)["first"]["pattern"])


TOKENS = np.arange(12)
ROWS = np.ones((12, 256), np.float32)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"tokens": TOKENS}, "nothing to check"),
        ({"tokens": TOKENS, "layers.9.out": ROWS}, "nothing to check"),
        ({"embed": ROWS}, "tensor tokens is missing"),
        ({"tokens": TOKENS - 1, "embed": ROWS}, "token -1 at position 0 is outside the vocabulary"),
        ({"tokens": TOKENS * 1.0, "embed": ROWS}, "expected an integer type"),
        ({"tokens": TOKENS, "embed": ROWS.T}, "looks transposed; expected [12, 256]"),
        ({"tokens": TOKENS, "embed": ROWS[:, :250]}, "expected rows of [256]"),
        ({"tokens": TOKENS, "embed": ROWS[:5]}, "5 rows of [256]; expected 12 rows"),
        ({"tokens": TOKENS, "embed": ROWS[:2], "positions": TOKENS[-2:] + 1}, "holds 12"),
        ({"tokens": TOKENS, "embed": ROWS.astype(np.int32)}, "expected a float type"),
        (
            {"tokens": TOKENS, "layers.3.router_weights": ROWS[:, :8]},
            "expected layers.3.router_ids",
        ),
    ],
)
def test_an_unusable_trace_is_refused_by_name(step5, save, tensors, message):
    line = step5.refusal("check", "--model", "synth:mini", save(tensors))
    assert "port.safetensors" in line
    assert message in line


def test_diff_names_the_first_tap_that_moved(step5, own_trace, own_taps, save):
    assert "193 taps are identical" in step5("diff", own_trace, save(own_taps)).stdout
    own_taps["layers.2.out"][11, 4] *= 1.001
    own_taps["final_norm"] *= 2
    text = step5("diff", own_trace, save(own_taps), status=1).stdout
    assert "2 of 193 taps moved, first layers.2.out" in text
    assert "position 11, element 4" in text
    assert "may be mere reordering" in text


def test_a_digest_gates_changes_and_takes_a_new_baseline(
    step5, own_trace, own_taps, save, tmp_path
):
    baseline = tmp_path / "baseline.json"
    step5("record", "--model", "synth:mini", "--random-tokens", 44, "--digest", baseline)
    step5("diff", baseline, own_trace)

    del own_taps["embed"]
    assert "missing" in step5("diff", baseline, save(own_taps), status=1).stdout
    step5("diff", baseline, save(own_taps), "--accept")
    step5("diff", baseline, save(own_taps))

    assert "not a digest" in step5.refusal("diff", own_trace, baseline, "--accept")
    own_taps["layers.0.out"][0, 0] = np.nan
    assert "NaN" in step5("diff", save(own_taps), save(own_taps), status=1).stderr
    own_taps["tokens"][0] += 1
    assert "tokens differ" in step5.refusal("diff", baseline, save(own_taps))


def test_an_expert_id_that_was_never_judged_is_not_followed(step5, own_taps, save, mini_folder):
    names = ["tokens", *(f"layers.3.{tap}" for tap in ("ffn_norm", "router_ids", "expert_gate"))]
    own_taps["layers.3.router_ids"][5, 0] = 100_000
    trace = save({name: own_taps[name] for name in names})
    first = step5.check(trace, "--no-gaps", model=mini_folder, status=1)["first"]
    assert (first["tap"], first["position"]) == ("layers.3.expert_gate", 5)


def test_scores_without_summaries_do_not_pass_on_their_empty_rows(step5, own_taps, save):
    taps = ("index_q", "index_weights", "region_scores")
    trace = save({name: own_taps[name] for name in ["tokens", *(f"layers.3.{t}" for t in taps)]})
    assert "nothing to check" in step5.refusal("check", "--model", "synth:mini", trace, "--no-gaps")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_diff_fails_on_a_value_that_is_not_finite(step5, own_taps, save, tmp_path, value):
    own_taps["layers.5.out"][3, 7] = value
    spoilt = save(own_taps, "spoilt.safetensors")
    assert "NaN or an infinity" in step5("diff", spoilt, spoilt, status=1).stderr
    assert "infinity" in step5.refusal("diff", tmp_path / "baseline.json", spoilt, "--accept")
    del own_taps["layers.5.out"]
    done = step5("diff", save(own_taps), spoilt, status=1)
    assert "first layers.5.out" in done.stdout
    assert "mere reordering" not in done.stdout


def test_diff_lets_minus_infinity_mask_scores(step5, own_taps, save):
    own_taps["layers.3.region_scores"][0] = -np.inf
    step5("diff", save(own_taps), save(own_taps))


def test_diff_fails_on_equal_values_at_other_positions(step5, own_taps, save, tmp_path):
    def at(*positions):
        taps = {"tokens": own_taps["tokens"], "layers.0.out": own_taps["layers.0.out"][:2]}
        taps["layers.0.out.positions"] = np.array(positions, np.int32)
        return save(taps, f"at-{positions[1]}.safetensors")

    baseline = tmp_path / "baseline.json"
    step5("diff", baseline, at(0, 1), "--accept")
    step5("diff", baseline, at(0, 1))
    for before in baseline, at(0, 1), at(0, 9):
        assert "other positions" in step5("diff", before, at(0, 5), status=1).stderr


def test_diff_takes_few_moved_experts_for_reordering_and_not_most(step5, own_trace, own_taps, save):
    ids = own_taps["layers.3.router_ids"]
    ids[:] = ids[:, ::-1]
    assert "mere reordering" in step5("diff", own_trace, save(own_taps), status=1).stdout
    ids[:] = (ids + 5) % 24
    assert "more than reordered" in step5("diff", own_trace, save(own_taps), status=1).stdout


@pytest.mark.parametrize("options", [["--no-gaps"], ["--sample", 2]])
def test_an_infinity_fails_in_rows_that_are_not_judged(step5, own_taps, save, options):
    kept = ("tokens", "embed", "layers.0.attn_norm", "layers.1.q_proj", "layers.1.out")
    taps = {name: own_taps[name] for name in kept}
    skipped = step5.check(save(taps), *options)["skipped"]
    if options == ["--no-gaps"]:
        assert [(tap["tap"], tap["rows"]) for tap in skipped] == [(name, 44) for name in kept[3:]]
    taps["layers.1.q_proj"][17, 0, 3] = np.inf
    first = step5.check(save(taps), *options, status=1)["first"]
    assert (first["tap"], first["position"], first["non_finite"]) == ("layers.1.q_proj", 17, True)
