"""`check` with a port's own weights and profile."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import tensor_files
from numpy_port import Port
from quantised_port import QuantisedPort, eight_bit, nvfp4
from support import ROOT
from tensor_files import BF16, E4M3

TOKENS = np.random.default_rng(11).integers(0, 128896, 48)
PROFILE = ROOT / "conformance/tests/quantised.profile.json"
INT8 = {"type": "int8", "block": 32, "scale": "f16"}
SOME_LAYERS = ("--layers", "0,3")


@pytest.fixture(scope="module")
def port(mini_folder):
    return QuantisedPort(mini_folder)


@pytest.fixture(scope="module")
def overlay(port, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlays") / "four bit"
    tensor_files.save(port.matrices, folder / "matrices.safetensors")
    return folder


@pytest.fixture(scope="module")
def correct(port):
    return port.run(TOKENS)


@pytest.fixture
def profile(tmp_path):
    def write(**keys):
        (tmp_path / "profile.json").write_text(json.dumps(keys))
        return tmp_path / "profile.json"

    return write


def outputs_of(taps):
    return {name: value for name, value in taps.items() if name.endswith(("tokens", ".out"))}


def pieces(weights, names):
    """The named tensors and single experts."""
    found = {}
    for name in names:
        before, is_expert, after = name.partition("experts.")
        expert, _, rest = after.partition(".")
        found[name] = weights[before + rest][int(expert)] if is_expert else weights[name]
    return found


def test_a_quantised_engine_passes_only_with_its_weights_and_profile(step5, correct, save, overlay):
    trace = save(correct)
    report = step5.check(trace, "--weights", overlay, "--profile", PROFILE)
    assert (report["verdict"], report["skipped"], report["warnings"]) == ("conformant", [], [])
    assert "cache: f16" in report["profile"]["declares"]
    assert all(0.05 < each["relative_error"] < 0.15 for each in report["weights"]["errors"])
    taps = {each["tap"]: each for each in report["taps"]}
    assert taps["layers.3.q_proj"]["weight_error"] > 100 * taps["layers.3.q_proj"]["relative_error"]
    assert taps["layers.3.q_rope"]["weight_error"] is None

    first = step5.check(trace, "--weights", overlay, "--layers", 0, status=1)["first"]
    assert (first["tap"], first["cause"]) == ("layers.0.q_proj", "activations-int8")
    assert step5.check(trace, "--profile", PROFILE, "--layers", 0, status=1)["verdict"] == "wrong"
    step5.check(save(outputs_of(correct)), "--weights", overlay, "--profile", PROFILE)


@pytest.mark.parametrize(
    ("fault", "tap"),
    [
        ("router-bf16", "layers.3.router_logits"),
        ("shared-add-bf16", "layers.3.ffn_out"),
        ("router-scale-twice", "layers.3.router_weights"),
        ("window-off-by-one", "layers.0.attn_heads"),
    ],
)
def test_the_profile_hides_no_other_fault(step5, port, save, overlay, profile, fault, tap):
    trace = save(port.run(TOKENS, fault=fault))
    options = ["--weights", overlay, *SOME_LAYERS, "--profile"]
    first = step5.check(trace, *options, PROFILE, status=1)["first"]
    assert (first["tap"], first["cause"]) == (tap, fault)

    lenient = profile(cache="f16", product_inputs=INT8, accept=[fault])
    warnings = step5.check(trace, *options, lenient)["warnings"]
    assert any("another function" in line for line in warnings) == (first["verdict"] == "wrong")


def test_an_accepted_fault_may_be_absent(step5, correct, save, overlay, profile):
    lenient = profile(cache="f16", product_inputs=INT8, accept=["router-bf16"])
    report = step5.check(save(correct), "--weights", overlay, "--layers", 3, "--profile", lenient)
    assert report["warnings"] == ["the profile accepts router-bf16, which the port does not show"]


@pytest.mark.parametrize(
    ("choices", "declared"),
    [
        (
            {"narrow": np.float32, "fault": "router-bf16"},
            {
                "activations": "f32",
                "indexer": "f32",
                "product_inputs": {"all": INT8},
                "accept": ["router-bf16"],
            },
        ),
        ({"inputs": nvfp4, "cache": E4M3}, {"cache": "e4m3", "product_inputs": {"all": "nvfp4"}}),
        (
            {"inputs": np.asarray, "cache": eight_bit, "ranks": 2},
            # Attention's own roundings hide whether the cache's scales are F16.
            {"cache": "int8", "all_reduce": {"type": "bf16", "ranks": 2}},
        ),
    ],
)
def test_a_draft_finds_the_choices(step5, port, save, overlay, tmp_path, choices, declared):
    trace, draft = save(port.run(TOKENS, **choices)), tmp_path / "draft.json"
    options = ["--weights", overlay, *SOME_LAYERS]
    step5.check(trace, *options, "--draft-profile", draft, status=1)
    assert json.loads(draft.read_text()) == {"format": "step5-profile", "version": 1} | declared
    assert step5.check(trace, *options, "--profile", draft)["verdict"] == "conformant"


def test_a_draft_declares_no_type_that_the_trace_cannot_show(step5, mini_folder, save, tmp_path):
    taps = Port(mini_folder).run(TOKENS[:16], unrounded=["before rope"])
    narrow = {k: v.astype(BF16) for k, v in taps.items() if k.endswith(("_proj", "_rope", "_norm"))}
    draft = tmp_path / "draft.json"
    step5.check(save(taps | narrow), "--layers", 0, "--draft-profile", draft, status=1)
    assert list(json.loads(draft.read_text()).items())[2:] == [("accept", ["qk-norm-unrounded"])]


def test_a_draft_never_accepts_a_wrong_fault(step5, port, save, overlay, tmp_path):
    trace, draft = save(port.run(TOKENS, fault="router-scale-twice")), tmp_path / "draft.json"
    options = ["--weights", overlay, "--layers", 3]
    step5.check(trace, *options, "--draft-profile", draft, status=1)
    report = step5.check(trace, *options, "--profile", draft, status=1)
    assert [finding["cause"] for finding in report["findings"]] == ["router-scale-twice"]


def test_keys_and_values_may_be_dumped_as_cached(step5, port, save, overlay, profile):
    taps = port.run(TOKENS, cache=eight_bit)
    taps |= {name: eight_bit(taps[name]) for name in ("layers.0.k_rope", "layers.0.v_proj")}
    declared = profile(cache=INT8, product_inputs=INT8)
    step5.check(save(taps), "--weights", overlay, "--layers", 0, "--profile", declared)


def test_one_layer_needs_only_the_listed_weights(step5, port, save, mini_folder, tmp_path):
    taps = port.run(TOKENS[:8])
    config = mini_folder / "config.json"
    options = [save(taps), "--layers", 3, "--profile", PROFILE]
    needed = step5("check", "--model", config, *options, "--list-weights").stdout.split()
    experts = {int(name.split(".")[5]) for name in needed if ".experts." in name}
    assert experts == set(taps["layers.3.router_ids"].flat)
    assert all(name.startswith("model.layers.3.") and "ssmax" not in name for name in needed)

    weights = pieces(port.weights, needed)
    assert step5.check(*options, "--weights", save(weights, "w"), model=config)["skipped"] == []

    expert = int(taps["layers.3.router_ids"][0, 0])
    absent = ["self_attn.o_proj.weight", f"moe.experts.{expert}.up_proj.weight"]
    absent = [f"model.layers.3.{name}" for name in absent]
    fewer = save({name: weights[name] for name in needed if name not in absent}, "w")
    junit = tmp_path / "report.xml"
    report = step5.check(*options, "--weights", fewer, "--junit", junit, model=config)
    assert report["weights"]["missing"] == absent
    assert [(each["tap"], each["rows"]) for each in report["skipped"]] == [
        ("layers.3.attn_out", 8),
        ("layers.3.expert_up", (taps["layers.3.router_ids"] == expert).sum()),
    ]
    assert len(ElementTree.parse(junit).findall(".//skipped")) == 2

    taps["layers.3.attn_out"][1, 5] = np.nan
    save(taps)
    first = step5.check(*options, "--weights", fewer, model=config, status=1)["first"]
    assert (first["tap"], first["position"]) == ("layers.3.attn_out", 1)


def test_experts_behind_a_gap_are_found_by_replay(step5, port, save, mini_folder):
    taps = port.run(TOKENS[:8])
    config = mini_folder / "config.json"
    outputs = outputs_of(taps) | {"layers.4.out": taps["layers.4.out"][-1:]}
    options = [save(outputs), "--layers", 4, "--profile", PROFILE]
    done = step5("check", "--model", config, *options, "--list-weights")
    assert "listed whole" in done.stderr
    rest = [name for name in done.stdout.split() if port.weights[name].ndim < 3]
    weights = ["--weights", save(pieces(port.weights, rest), "w")]
    assert "no tap has its weights" in step5.refusal("check", "--model", config, *options, *weights)

    needed = step5("check", "--model", config, *options, *weights, "--list-weights").stdout.split()
    experts = {int(name.split(".")[5]) for name in needed if ".experts." in name}
    assert set(taps["layers.4.router_ids"][-1]) <= experts < set(range(24))
    save(pieces(port.weights, needed), "w")
    assert step5.check(*options, *weights, model=config)["skipped"] == []


def test_the_models_own_tensors_serve_as_an_overlay(step5, own_trace, save, mini_folder):
    stored = {}
    for shard in mini_folder.glob("*.safetensors"):
        stored |= {k: v for k, v in tensor_files.load(shard).items() if ".layers.3." in k}
    options = [own_trace, "--layers", 3, "--weights"]
    report = step5.check(*options, save(stored), model=mini_folder / "config.json")
    assert report["verdict"] == "exact"

    stack = "model.layers.3.moe.up_proj.weight"
    scales = stored[stack + "_scale_inv"].repeat(128, 1).repeat(128, 2)
    one_expert = {"model.layers.3.moe.experts.5.up_proj.weight": (stored[stack] * scales)[5]}
    assert step5.check(*options, save(one_expert))["verdict"] == "conformant"


def test_a_weight_that_no_quantiser_gives_is_warned_of(step5, port, correct, save):
    name = "model.layers.0.input_layernorm.weight"
    weights = save({name: port.weights[name] + 1, "model.layers.0.q_norm": np.ones(3)}, "w")
    report = step5.check(save(correct), "--weights", weights, "--layers", 0, status=1)
    assert "model.layers.0.q_norm is no tensor of this model" in report["warnings"][0]
    assert report["warnings"][1].startswith(name + " differs from the model's")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("self_attn.g_proj.weight", np.ones((3, 5), np.float32), "is F32 [3, 5], expected"),
        ("input_layernorm.weight", np.ones(256, np.int32), "expected a float type"),
        ("input_layernorm.weight", np.full(256, np.nan, np.float32), "has a NaN"),
        ("moe.experts.99.up_proj.weight", np.ones((3, 5), np.float32), "is of no expert"),
        ("self_attn.q_proj.weight_scale", np.ones(1, np.float32), "holds scales"),
    ],
)
def test_a_bad_overlay_is_refused_by_name(step5, own_trace, save, name, value, message):
    weights = save({f"model.layers.3.{name}": value})
    line = step5.refusal("check", "--model", "synth:mini", own_trace, "--weights", weights)
    assert f"model.layers.3.{name}" in line
    assert message in line


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"activation": "f16"}, '"activation" is unknown; the nearest valid one is activations'),
        ({"cache": {"type": "int8", "blok": 32}}, '"cache.blok" is unknown'),
        ({"product_inputs": {"expert": "fp8"}}, "nearest valid one is product_inputs.experts"),
        ({"cache": {"type": "f16", "block": 32}}, "cache.type"),
        ({"activations": "fp16"}, "expected one of bf16, f16, f32"),
        ({"accept": ["router-bf61"]}, "such as router-bf16"),
        ({"all_reduce": {"type": "bf16"}}, "all_reduce.ranks is missing"),
        ({"version": 2}, "version is 2"),
    ],
)
def test_a_bad_profile_is_refused_by_name(step5, own_trace, profile, keys, message):
    options = ["--model", "synth:mini", own_trace, "--profile", profile(**keys)]
    assert message in step5.refusal("check", *options)
