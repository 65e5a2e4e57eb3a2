"""What real engines do, in the NumPy port: each is drafted, and then `conformant`."""

import json

import ml_dtypes
import numpy as np
import pytest
import tensor_files
from numpy_faults import SeededPort
from numpy_port import F32
from quantised_port import blocks_of, eight_bit, through
from tensor_files import E4M3
from varied_port import layer_outputs

TOKENS = np.random.default_rng(8).integers(0, 512, 100)


@pytest.fixture(scope="module")
def model(step5, tmp_path_factory):
    """Layer 1 has FP8 experts, and layer 2 BF16 ones and the indexer."""
    folder = tmp_path_factory.mktemp("engines") / "model"
    settings = [
        "vocab_size=512", "num_hidden_layers=3", "moe_layer_list=1,2", "moe_num_experts=12",
        "layer_types=sliding_attention,sliding_attention,full_attention",
        'modules_to_not_convert=["model.layers.2.moe.experts.w13_weight"]',
    ]  # fmt: skip
    step5("synth", "mini", *(x for each in settings for x in ("--set", each)), "--out", folder)
    return folder


@pytest.fixture
def drafted(step5, save, tmp_path):
    """The declarations, once the trace has been seen to pass under them and not without."""

    def run(model, taps, *options):
        trace, draft = save(taps), tmp_path / "draft.json"
        step5.check(trace, "--draft-profile", draft, *options, model=model, status=1)
        assert step5.check(trace, "--profile", draft, *options, model=model)["passed"]
        declared = json.loads(draft.read_text())
        return {key: declared[key] for key in declared.keys() - {"format", "version"}}

    return run


class CalibratedPort(SeededPort):
    codes_all_experts = False

    def experts(self, name, x, ids, projection):
        scale_name = f"model.{self.prefix}moe.{projection}_proj.input_scale"
        x = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
        if scale_name in self.weights or self.codes_all_experts:
            overall = self.weights.get(scale_name, np.full(12, 0.002, F32))[ids][..., None, None]
            blocks, largest = blocks_of(x, 16)
            scale = through(E4M3, (largest / 6 / overall).clip(0, 448)) * overall
            ratios = (blocks / np.maximum(scale, 1e-30)).clip(-6, 6)
            x = (through(ml_dtypes.float4_e2m1fn, ratios) * scale).reshape(x.shape)
        return super().experts(name, x, ids, projection)


@pytest.fixture(scope="module")
def calibrated(step5, model):
    folder = model.with_name("nvfp4")
    step5("convert", "--model", model, "--out", folder)
    random = np.random.default_rng(1)
    for shard in sorted(folder.glob("*.safetensors")):
        tensors = tensor_files.load(shard)
        for name in sorted(name for name in tensors if name.endswith("input_scale")):
            largest = random.uniform(20, 49, 12) if "down" in name else random.uniform(4, 6, 12)
            tensors[name] = (largest / (448 * 6)).astype(F32)
        tensor_files.save(tensors, shard)
    return folder


def test_nvfp4_inputs_under_the_checkpoints_scale(step5, calibrated, drafted, save, tmp_path):
    port = CalibratedPort(calibrated)
    taps = port.run(TOKENS[:32])
    coding = {"type": "nvfp4", "block": 16, "global_scale": "input_scale"}
    assert drafted(calibrated, taps) == {"inputs_by_weights": {"NVFP4": coding}}
    step5.check(save(layer_outputs(taps)), "--profile", "tensorrt-llm", model=calibrated)

    port.codes_all_experts = True
    options = save(port.run(TOKENS[:32])), "--profile", tmp_path / "draft.json"
    assert (
        step5.check(*options, model=calibrated, status=1)["first"]["tap"] == "layers.2.expert_gate"
    )


def test_experts_stored_one_by_one_are_the_same_model(step5, calibrated, tmp_path):
    tensors = {}
    for shard in calibrated.glob("*.safetensors"):
        for name, value in tensor_files.load(shard).items():
            if ".moe." not in name or "_proj" not in name:
                tensors[name] = value
                continue
            for expert, part in enumerate(value):
                tensors[name.replace(".moe.", f".moe.experts.{expert}.")] = np.asarray(part)
    tensor_files.save(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((calibrated / "config.json").read_bytes())
    trace = tmp_path / "trace" / "own.safetensors"
    trace.parent.mkdir()
    step5("record", "--model", calibrated, "--random-tokens", 12, "--out", trace)
    assert step5.check(trace, model=tmp_path)["verdict"] == "exact"
    assert "NVFP4" in step5("inspect", tmp_path).stdout
    complaint = step5.refusal("convert", "--model", tmp_path, "--out", tmp_path / "again")
    assert "holds each expert on its own" in complaint


def test_a_disabled_indexer_means_dense_attention(step5, tmp_path):
    folder, trace = tmp_path / "model", tmp_path / "t.safetensors"
    step5("synth", "mini", "--set", "vocab_size=512", "--out", folder)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["sparse_config"]["enabled"] = False
    (folder / "config.json").write_text(json.dumps(config))
    done = step5("record", "--model", folder, "--random-tokens", 60, "--out", trace)
    assert "attend to every key" in done.stderr
    assert "attend to every key" in step5("inspect", folder, "--json", "-").stdout
    taps = tensor_files.load(trace)
    assert not [name for name in taps if "index" in name]
    keeps_all = "synth:mini:vocab_size=512:topk=8"
    assert step5.check(trace, model=keeps_all)["verdict"] in ("exact", "conformant")
    found = step5.check(trace, model="synth:mini:vocab_size=512", status=1)
    assert found["first"]["cause"] == "dense-past-topk"


def test_scales_that_are_powers_of_two(model, drafted):
    class Port(SeededPort):
        def expert_inputs(self, x):
            blocks, largest = blocks_of(x, 128)
            scale = np.exp2(np.ceil(np.log2(largest / 448)))
            return (self.fp8(blocks / scale) * scale).reshape(x.shape)

    declared = drafted(model, Port(model).run(TOKENS[:16]), "--layers", 1)
    assert '"fit": "power_above"' in json.dumps(declared)


def test_angles_made_by_repeated_multiplication(step5, model, drafted):
    class Port(SeededPort):
        def frequencies(self, name, span):
            step = F32(super().frequencies(name, span)[1] * (1 + 2.0**-23))
            return np.cumprod([1, *[step] * (span // 2 - 1)], dtype=F32)

    port = Port(model)
    port.begin(np.zeros(900, np.int32), F32)
    port.layer, port.prefix, port.fault = 0, "layers.0.", None
    keys = port.round("k_proj", np.random.default_rng(1).normal(size=(900, 2, 192)).astype(F32))
    port.rope("k_rope", port.head_norm(keys, "self_attn.k_norm.weight"), 192)
    assert drafted(model, port.taps, "--no-gaps") == {
        "activations": "f32",
        "rope_angles": "iterated",
    }


def test_any_choice_among_tied_regions(step5, model, drafted, save, tmp_path):
    taps = SeededPort(model).run(TOKENS, "regions-tie-high")
    assert drafted(model, taps, "--layers", 2) == {"region_ties": "any"}
    options = "--profile", tmp_path / "draft.json", "--layers", 2
    step5.check(save(layer_outputs(taps)), *options, model=model)
    other = save(SeededPort(model).run(TOKENS, "regions-by-magnitude"))
    assert (
        step5.check(other, *options, model=model, status=1)["first"]["cause"]
        == "regions-by-magnitude"
    )


def test_other_kernels_for_the_last_rows(step5, model, drafted, save, tmp_path):
    class Port(SeededPort):
        def product(self, name, x, matrix):
            if name.startswith("mlp_"):
                x = np.concatenate([x[:24], eight_bit(x[24:])])
            return super().product(name, x, matrix)

    assert drafted(model, Port(model).run(TOKENS[:32]), "--layers", 0).keys() == {"either"}
    options = save(Port(model).run(TOKENS[:32], "swiglu-swapped")), "--layers", 0
    report = step5.check(*options, "--profile", tmp_path / "draft.json", model=model, status=1)
    assert (report["first"]["cause"], report["first"]["positions"]) == (
        "swiglu-swapped",
        [*range(32)],
    )


def test_a_cache_that_differs_by_layer(model, drafted):
    class Port(SeededPort):
        def cached(self, heads):
            return through(E4M3, heads) if self.is_full() else heads

    assert drafted(model, Port(model).run(TOKENS[:32])) == {
        "by_layer": [{"layers": [2], "cache": "e4m3"}]
    }


def test_logits_that_are_cut(step5, model, save, tmp_path):
    taps = SeededPort(model).run(TOKENS[:16], logits=True)
    trace, profile = save(taps | {"logits": taps["logits"][:, :500]}), tmp_path / "profile.json"
    assert "logits" in step5.refusal("check", "--model", model, trace)
    profile.write_text('{"logits": 500}')
    assert step5.check(trace, "--profile", profile, model=model)["taps"][-1]["tap"] == "logits"
    profile.write_text('{"logits": 513}')
    assert "at most the vocabulary's 512" in step5.refusal(
        "check", "--model", model, trace, "--profile", profile
    )


@pytest.mark.parametrize(
    ("profile", "complaint"),
    [
        ({"cache": {"type": "q8_0", "hadamard": 48}}, "a power of two"),
        ({"cache": {"type": "q8_0", "hadamard": 128}}, "a size that divides 192"),
        ({"cache": {"type": "fp8", "fit": "range"}}, "power_above"),
        ({"cache": {"type": "nvfp4", "global_scale": "input_scale"}}, "a positive number"),
        (
            {"product_inputs": {"type": "nvfp4", "global_scale": "input_scale"}},
            "input_scale is missing",
        ),
        ({"either": [{"either": []}]}, "either"),
        ({"either": [{}] * 17}, "at most 16"),
        ({"inputs_by_weights": {"Q4_KM": "int8"}}, "Q4_K"),
    ],
)
def test_a_bad_profile_is_refused(step5, model, save, tmp_path, profile, complaint):
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    options = save(SeededPort(model).run(TOKENS[:8])), "--profile", tmp_path / "profile.json"
    assert complaint in step5.refusal("check", "--model", model, *options)


def test_an_unknown_name_lists_the_shipped_profiles(step5, own_trace):
    refusal = step5.refusal("check", "--model", "synth:mini", own_trace, "--profile", "llamacpp")
    assert "llama.cpp, sglang, tensorrt-llm, transformers" in refusal


def test_an_overlay_needs_no_known_quantisation(step5, model, save, tmp_path):
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["model_type"] = "step5_text"
    config["quantization_config"] = {"quant_method": "compressed-tensors"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    trace = save(SeededPort(model).run(TOKENS[:8]))
    options = trace, "--weights", model, "--layers", 0
    assert step5.check(*options, model=tmp_path / "config.json")["passed"]
