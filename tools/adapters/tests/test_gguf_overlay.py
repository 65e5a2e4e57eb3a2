"""GGUF files, written here by the gguf package, turned into overlays."""

import json

import gguf
import numpy as np
import pytest
import tensor_files
from numpy_port import Port
from safetensors.numpy import load_file

from step5_port.gguf_overlay import main

Q8_0 = gguf.GGMLQuantizationType.Q8_0
ATTENTION = "model.layers.3.self_attn."


@pytest.fixture(scope="module")
def weights(mini_folder):
    """Of layers 0, 3 and 6, where the experts are BF16."""
    stored = {}
    for shard in mini_folder.glob("*.safetensors"):
        stored |= tensor_files.load(shard)
    return {
        name: value.astype(np.float32)
        for name, value in stored.items()
        if name.startswith(("model.layers.0.", "model.layers.6.", ATTENTION, "model.norm"))
    }


@pytest.fixture
def convert(mini_folder, tmp_path, capsys):
    def run(tensors, *args, rules=None, status=0, cut=None):
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", "step35")
        for name, value in tensors.items():
            writer.add_tensor(name, value, raw_dtype=Q8_0 if value.dtype == np.uint8 else None)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        (tmp_path / "model.gguf").write_bytes((tmp_path / "model.gguf").read_bytes()[:cut])
        if rules is not None:
            name_map = {"format": "step5-gguf-map", "version": 1, "tensors": rules}
            (tmp_path / "map.json").write_text(json.dumps(name_map))
            args = (*args, "--map", tmp_path / "map.json")
        args = (tmp_path / "model.gguf", "--model", mini_folder, "--out", tmp_path / "out", *args)
        assert main(list(map(str, args))) == status
        if status != 0:
            assert not (tmp_path / "out").exists()
            return capsys.readouterr().err
        (shard,) = (tmp_path / "out").iterdir()
        return load_file(shard)

    return run


def test_the_gguf_packages_own_names_map_back(weights, convert):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.STEP35, 8)
    tensors, expected = {"blk.8.nextn.enorm.weight": np.ones(4, np.float32)}, {}
    for name, value in weights.items():
        if name.startswith(ATTENTION):
            continue
        stored = value + 1 if name.endswith("norm.weight") else value
        if value.ndim > 1:
            stored = gguf.quantize(value, Q8_0)
            value = gguf.dequantize(stored, Q8_0)
        suffixed = name.replace("router_bias", "router_bias.bias")
        tensors[names.get_name(suffixed, (".weight", ".bias"))] = stored
        if value.ndim == 3:
            expected |= {name.replace("moe", f"moe.experts.{e}"): w for e, w in enumerate(value)}
        else:
            expected[name] = value
    found = convert(tensors)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        offset = 1 if name.endswith("norm.weight") else 0
        assert np.array_equal(found[name].astype(np.float32) + offset, value + offset), name
    assert {name[:14] for name in convert(tensors, "--layers", "0-2")} == {
        "model.layers.0",
        "model.norm.wei",
    }


def test_a_port_on_gguf_weights_passes_only_with_the_overlay(
    step5, mini_folder, convert, save, tmp_path
):
    port, layer = Port(mini_folder), "model.layers.6."
    tensors = {"blk.6.attn_norm.weight": port.weights[layer + "input_layernorm.weight"] + 1}
    for stored, name in ("attn_q", "self_attn.q_proj"), ("ffn_up_exps", "moe.up_proj"):
        codes = gguf.quantize(port.weights[f"{layer}{name}.weight"].astype(np.float32), Q8_0)
        tensors[f"blk.6.{stored}.weight"] = codes
        port.weights[f"{layer}{name}.weight"] = gguf.dequantize(codes, Q8_0)
    convert(tensors)
    trace = save(port.run(np.arange(100, 108)))
    report = step5.check(trace, "--layers", 6, "--weights", tmp_path / "out")
    assert (report["verdict"], report["warnings"]) == ("conformant", [])
    findings = step5.check(trace, "--layers", 6, status=1)["findings"]
    assert [finding["tap"] for finding in findings] == ["layers.6.q_proj", "layers.6.expert_up"]


def test_fused_and_interleaved_tensors_are_taken_apart(weights, convert):
    def interleaved(weight):  # layer 3 rotates the first 64 of a head's 192 rows
        heads = weight.reshape(-1, 192, weight.size // len(weight)).copy()
        heads[:, :64] = np.stack([heads[:, :32], heads[:, 32:64]], 2).reshape(len(heads), 64, -1)
        return heads.reshape(weight.shape)

    names = [f"{ATTENTION}{each}.weight" for each in ("q_proj", "k_proj", "v_proj", "q_norm")]
    q, k, v, norm = (weights[name] for name in names)
    gate, up = (weights[f"model.layers.6.moe.{each}_proj.weight"] for each in ("gate", "up"))
    tensors = {
        "blk.3.attn_qkv.weight": np.concatenate([interleaved(q), interleaved(k), v]),
        "blk.3.attn_q_norm.weight": interleaved(norm),
        "blk.6.ffn_gate_up_exps.weight": np.concatenate([gate, up], 1),
        "v.patch_embd.weight": norm,
    }
    *fused, norm_name = (name.replace(".3.", ".{n}.") for name in names)
    rules = {
        "blk.{n}.attn_qkv.weight": {"to": fused, "interleaved": True},
        "blk.{n}.attn_q_norm.weight": {"to": norm_name, "interleaved": True},
        "v.patch_embd.weight": None,
    }
    found = convert(tensors, rules=rules)
    assert all(np.array_equal(found[name], weights[name]) for name in names)
    assert np.array_equal(found["model.layers.6.moe.experts.17.up_proj.weight"], up[17])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("blk.0.mystery", {}, "tensor blk.0.mystery has no rule"),
        ("blk.0.attn_q_norm.weight", {}, "is [256], expected [192] for model.layers.0.self_attn"),
        ("blk.0.attn_q.weight", {}, "is [256], expected [1536, 256]"),
        ("x", {"rules": {"x": "model.nrom.weight"}}, "expected a tensor of the checkpoint"),
        ("x", {"rules": {"x": {"to": "a", "plus_1": True}}}, "map.json: x: has plus_1"),
        ("x", {"rules": {"x": "a.{n}"}}, "expected {n} in this name"),
        ("x", {"rules": []}, 'map.json: expected "format"'),
        ("output_norm.weight", {"cut": -100}, "expected a whole GGUF file"),
        ("output_norm.weight", {"cut": 0}, "expected a whole GGUF file"),
    ],
)
def test_bad_input_gets_one_line(convert, name, options, message):
    error = convert({name: np.ones(256, np.float32)}, status=2, **options)
    assert message in error
    assert error.count("\n") == 1
