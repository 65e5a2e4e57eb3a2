"""`approximate` is for other precisions alone. The campaigns in tools/tests run many more cases."""

import numpy as np
import pytest
from imprecise_ports import PORTS
from mutation_campaign import Mutants, layer_traces, outcomes
from numpy_mutants import Mutation
from numpy_port import F32
from precision_campaign import reports

ROWS, KEYS = np.indices((64, 64))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mutants")


@pytest.fixture(scope="module")
def mutants(step5, folder):
    return Mutants(step5.program, folder, 0)


@pytest.fixture
def first_finding(step5, mutants, save):
    def run(hook, replacement, layer=1, port=None, trace="all taps"):
        port = PORTS[port](mutants.model) if port else mutants.port
        mutation = Mutation("", "", layer, hook, replacement)
        taps = port.run_mutant(mutants.tokens, layer, mutants.input_of(layer), mutation)
        options = "--layers", layer, "--require", "approximate"
        path = save(layer_traces(taps, layer)[trace])
        return step5.check(path, *options, model=mutants.model, status=1)["first"]

    return run


def measured(finding):
    return [(each["name"], each["index"], round(each["found"], 2)) for each in finding["measured"]]


def masking(edit):
    return "attend", lambda _, correct, q, k, v, seen: correct(q, k, v, edit(seen))


def scaling_inputs(tap, first, end, factor):
    def product(_, correct, name, x, matrix):
        columns = np.arange(matrix.shape[1])
        inside = (columns >= first) & (columns < end) & (name == tap)
        return correct(name, x, matrix * np.where(inside, F32(factor), F32(1)))

    return "product", product


def scaling_expert(expert, factor):
    return lambda port, x: x * np.where(port.expert_ids() == expert, factor, 1)[..., None]


def without_expert_3(port, _):
    outputs, shares = (port.taps[port.prefix + n] for n in ("expert_out", "router_weights"))
    return (outputs * (shares * (port.expert_ids() != 3))[..., None]).sum(1)


def test_correct_ports_with_other_precisions_are_not_wrong(step5, mutants, folder):
    cases = reports(step5.program, folder, 0, layers=[3])
    assert len(cases) == 2 * len(PORTS)
    assert [case[:3] for case in cases if case[3]["verdict"] == "wrong"] == []


def test_mutants_are_wrong_and_get_no_cause(step5, mutants, folder):
    large = [each for each in outcomes(step5.program, folder, range(19, 35)) if each.counts()]
    assert len(large) > 24
    assert [str(each) for each in large if each.passes() or each.causes()] == []


@pytest.mark.parametrize(
    ("mutation", "layer", "expected"),
    [
        (scaling_inputs("k_proj", 32, 48, 0.9), 1, ("block of inputs 32-47", None, 0.9)),
        (scaling_inputs("g_proj", 48, 56, 0.8), 1, ("block of inputs 48-55", None, 0.8)),
        (scaling_inputs("mlp_out", 448, 512, 0), 1, ("block of inputs 448-511", None, 0)),
        (("expert_up", scaling_expert(7, 1.03)), 3, ("expert", 7, 1.03)),
        (("routed_out", without_expert_3), 3, ("expert", 3, 0)),
        (("combine", lambda _, f, a, b: f(a, b * F32(0.7))), 3, ("shared expert", None, 0.7)),
        (("shares", lambda _, f, *a: f(*a) / F32(1.2)), 3, ("routed scale", None, 2.5)),
        (("positions", lambda _, f, *a: f(*a) + 1), 1, ("RoPE position offset", None, 1)),
        (("positions", lambda _, f, *a: f(*a) % 40), 3, ("RoPE position offset", None, -40)),
        (("positions", lambda _, f, *a: f(*a) / 2), 1, ("scale of RoPE's positions", None, 0.5)),
        (masking(lambda seen: seen & ((KEYS > 0) | (ROWS == 0))), 1, ("key", 0, 0)),
        (
            masking(lambda seen: seen & ((KEYS // 4 != 9) | (ROWS < 40))),
            1,
            ("block of keys 36-39", None, 0),
        ),
    ],
)
def test_what_the_port_did_is_measured(first_finding, mutation, layer, expected):
    first = first_finding(*mutation, layer)
    assert (first["cause"], measured(first)) == (None, [expected])


def test_a_softmax_scale_that_grows_is_measured_by_row(first_finding):
    growth = 1 + np.arange(64, dtype=F32)[:, None] / 100
    scales = measured(first_finding("softmax_scale", lambda _, f: f() * growth))
    assert len(scales) == 4
    for name, position, scale in scales:
        assert (name, scale) == ("softmax scale", pytest.approx(1 + position / 100, abs=0.011))


def test_a_lost_expert_is_measured_from_layer_outputs(first_finding):
    def without_weakest(_, correct, *arguments):
        shares = correct(*arguments)
        return np.where(shares == shares.min(1, keepdims=True), 0, shares)

    first = first_finding("shares", without_weakest, 3, trace="layer outputs")
    assert measured(first) == [("expert with each token's lowest weight", None, 0)]


def noisy_in(mask):
    def add_noise(_, x):
        noise = np.random.default_rng(1).normal(0, 0.02 * x.std(), x.shape)
        return x + noise * mask(x)

    return add_noise


@pytest.mark.parametrize(
    ("tap", "mutation", "note"),
    [
        ("q_proj", noisy_in(lambda x: ROWS[:, :1] >= 8), "stands out at some positions"),
        ("q_proj", noisy_in(lambda x: np.arange(1536) % 192 < 100), "stands out in some columns"),
        ("attn_heads", noisy_in(lambda x: (np.arange(8) < 4)[:, None]), "stands out in head 0-3"),
        ("attn_out", lambda _, x: x + 0.02 * x.std(), "a constant is added"),
    ],
)
def test_an_error_of_8_bit_size_is_wrong_by_its_structure(first_finding, tap, mutation, note):
    assert note in " ".join(first_finding(tap, mutation)["pattern"])


def test_a_position_bias_is_found_in_the_noise_of_a_cache(first_finding):
    first = first_finding(
        "scores", lambda _, f, *a: f(*a) + KEYS / F32(200), port="calibrated FP8 cache"
    )
    assert "the scores change with the key's age" in " ".join(first["pattern"])


def test_choices_that_follow_the_bias_are_no_rounding(step5, mutants, save):
    logits = np.random.default_rng(1).normal(0, 1.5, (600, 24)).astype(F32)
    bias = mutants.port.weights["model.layers.3.moe.router_bias"]
    ids = mutants.port.best_experts(mutants.port.affinities(logits), 1.1 * bias)
    taps = {
        "tokens": np.zeros(600, int),
        "layers.3.router_logits": logits,
        "layers.3.router_ids": ids,
    }
    first = step5.check(save(taps), "--no-gaps", model=mutants.model, status=1)["first"]
    assert (first["verdict"], first["cause"]) == ("wrong", None)
    assert "the bias counts for more" in " ".join(first["pattern"])


def test_scores_that_are_as_noisy_as_4_bits_need_values_that_are(first_finding):
    first = first_finding("scores", lambda _, f, q, k: f(q[..., :-2], k[..., :-2]))
    assert first["tap"] == "layers.1.attn_heads"


@pytest.mark.parametrize("port", ["calibrated FP8 cache", "asymmetric 4-bit cache"])
def test_a_fault_beside_undeclared_noise_is_placed_and_named(first_finding, port):
    first = first_finding("in_window", lambda _, f, age: f(age - 1), port=port)
    assert (first["position"], first["cause"]) == (24, "window-off-by-one")
    assert measured(first) == [("window", None, 25)]
    stale = np.where(np.arange(64) == 40, 7, np.arange(64))
    first = first_finding("attend", lambda _, f, q, k, v, s: f(q, k, v[:, stale], s), port=port)
    assert first["cause"] is None
    assert 40 <= first["position"] < 48  # the first rows may hardly attend to it


def test_an_even_error_of_8_bit_size_needs_a_quantiser_across_a_gap(first_finding):
    first = first_finding(*scaling_inputs("mlp_up", 96, 104, 1.6), 0, trace="layer outputs")
    assert (first["tap"], first["cause"]) == ("layers.0.out", None)


def test_a_declared_4_bit_cache_is_conformant(step5, mutants, save, tmp_path):
    port = PORTS["4-bit cache"](mutants.model)
    trace = save(port.run_mutant(mutants.tokens, 1, mutants.input_of(1)))
    options, draft = (trace, "--layers", 1), tmp_path / "draft.json"
    report = step5.check(*options, "--draft-profile", draft, model=mutants.model, status=1)
    assert (report["verdict"], report["first"]["cause"]) == ("approximate", "cache-4bit")
    assert step5.check(*options, "--profile", draft, model=mutants.model)["verdict"] == "conformant"
