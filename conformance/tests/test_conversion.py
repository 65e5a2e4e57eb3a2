"""Converted weights: honest quantisers pass, and each mistake is named under them."""

import json
import shutil

import numpy as np
import pytest
from harsh_weights import make_harsh
from numpy_port import F32, Port
from quantised_port import blocks_of, eight_bit, four_bit, nvfp4, through
from tensor_files import BF16, E4M3

LAYER = "model.layers.3."
NORM, BIAS = LAYER + "input_layernorm.weight", LAYER + "moe.router_bias"
QUERY, ROUTER = LAYER + "self_attn.q_proj.weight", LAYER + "moe.gate.weight"
GATE, UP = LAYER + "moe.gate_proj.weight", LAYER + "moe.up_proj.weight"


def two_bit(matrix):
    """Blocks of 16 with a minimum and a step, as in Q2_K."""
    blocks, _ = blocks_of(matrix, 16)
    least = blocks.min(-1, keepdims=True)
    step = np.maximum(blocks.max(-1, keepdims=True) - least, 1e-30) / 3
    return (np.round((blocks - least) / step) * step + least).reshape(matrix.shape)


def fp8_for_the_tensor(matrix):
    scale = np.abs(matrix).max() / 448
    return through(E4M3, matrix / scale) * scale


QUANTISERS = [two_bit, four_bit, eight_bit, nvfp4, fp8_for_the_tensor]


def spread(scales):
    return scales.repeat(128, 1).repeat(128, 2)


def dequantised(stored):
    weights = {name: value.astype(F32) for name, value in stored.items() if name.startswith(LAYER)}
    for name in [name for name in weights if name.endswith("_scale_inv")]:
        weights[name.removesuffix("_scale_inv")] *= spread(weights.pop(name))
    return weights


def quantised(weights, quantiser):
    return {
        k: quantiser(v).astype(F32) if v.ndim > 1 and k != ROUTER else v for k, v in weights.items()
    }


@pytest.fixture(scope="module")
def model(step5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conversion") / "model"
    step5("synth", "mini", "--set", "vocab_size=1024", "--out", folder)
    return folder


@pytest.fixture(scope="module")
def port(model):
    return Port(model)


def judged(step5, model, overlay, *options, status=0):
    done = step5("check-weights", "--model", model, overlay, "--json", "-", *options, status=status)
    return json.loads(done.stdout)


def test_honest_overlays_pass_also_on_weights_with_outliers(step5, model, save, tmp_path):
    harsh = shutil.copytree(model, tmp_path / "harsh")
    make_harsh(harsh, 1)
    for folder in model, harsh:
        weights = dequantised(Port(folder).weights)
        for quantiser in QUANTISERS:
            report = judged(step5, folder, save(quantised(weights, quantiser)))
            assert len(report["errors"]) == len(weights) - 1  # ssmax_s is never read
            assert "model.norm.weight" in report["missing"]


def with_scales(change):
    def spoil(_, stored):
        return {GATE: stored[GATE].astype(F32) * spread(change(stored[GATE + "_scale_inv"]))}

    return spoil


def with_one_row_lost(weights, _):
    return {QUERY: weights[QUERY] * np.where(np.arange(1536) == 700, F32(0.01), 1)[:, None]}


def in_pairs(matrix):
    return matrix.reshape(-1, 2, 96, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


MISTAKES = [
    ("weight-one-added", lambda w, _: {NORM: w[NORM] + 1}),
    ("weight-one-missing", lambda w, _: {NORM: w[NORM] - 1}),
    ("weight-narrowed", lambda w, _: {BIAS: through(np.float16, w[BIAS])}),
    ("weight-narrowed", lambda w, _: {NORM: through(BF16, w[NORM] + 1) - 1}),
    ("weight-exchanged", lambda w, _: {GATE: w[UP], UP: w[GATE]}),
    ("weight-transposed", lambda w, _: {QUERY: w[QUERY].T.reshape(w[QUERY].shape)}),
    ("weight-rows-permuted", lambda w, _: {QUERY: in_pairs(w[QUERY])}),
    ("weight-experts-reordered", lambda w, _: {UP: w[UP][sorted(range(24), key=str)]}),
    ("weight-scales-lost", with_scales(np.ones_like)),
    ("weight-scales-inverted", with_scales(lambda s: 1 / s)),
    ("weight-scales-transposed", with_scales(lambda s: s.reshape(24, 2, 3).swapaxes(1, 2))),
    (None, with_scales(lambda s: 2 ** np.ceil(np.log2(s)))),
    (None, with_one_row_lost),
    (None, lambda w, _: {ROUTER: four_bit(w[ROUTER])}),
]


@pytest.mark.parametrize(("cause", "spoil"), MISTAKES)
def test_a_mistake_is_named_under_each_quantiser(step5, model, port, save, cause, spoil):
    spoilt = spoil(dequantised(port.weights), port.weights)
    for quantiser in two_bit, nvfp4, fp8_for_the_tensor:
        report = judged(step5, model, save(quantised(spoilt, quantiser)), status=1)
        found = {
            error["tensor"]: error["cause"] for error in report["errors"] if error["implausible"]
        }
        assert found == dict.fromkeys(spoilt, cause), quantiser.__name__


def test_a_port_that_computes_well_with_wrong_weights_fails(step5, model, save, tmp_path):
    port = Port(model)
    port.weights[NORM] = port.weights[NORM] - 1
    trace = save(port.run(np.arange(9)))
    options = trace, "--layers", 3, "--weights", save({NORM: port.weights[NORM]}, "w.safetensors")
    first = step5.check(*options, model=model, status=1)["first"]
    assert (first["tap"], first["cause"]) == ("layers.3.attn_norm", "weight-one-missing")
    assert NORM in first["detail"]

    part = tmp_path / "part.json"
    step5("check", "--model", model, *options, "--shard", "0/1", "--json", part, status=1)
    assert "weight-one-missing" in step5("merge", part, status=1).stdout
    trusted = step5.check(*options, "--trust-weights", model=model)
    assert any(NORM in warning for warning in trusted["warnings"])


def test_a_profile_may_accept_narrowed_norms(step5, model, port, save, tmp_path):
    overlay, profile = save({NORM: port.weights[NORM].astype(BF16)}), tmp_path / "profile.json"
    profile.write_text('{"accept": ["norm-weight-bf16"]}')
    assert judged(step5, model, overlay, status=1)["first"]["cause"] == "weight-narrowed"
    assert judged(step5, model, overlay, "--profile", profile)["passed"]
