"""The ready maps, on the project's own values under each engine's names and shapes."""

import collections
import io
import pickle
import sys
import types
import zipfile

import numpy as np
import pytest
import tensor_files
from tensor_files import BF16

LAYERS = range(8)
PASSES = [slice(0, 43), slice(43, 44)]
STORAGES = {"float32": "FloatStorage", "bfloat16": "BFloat16Storage", "int32": "IntStorage"}


@pytest.fixture
def torch_save(monkeypatch):
    """Writes what torch.save would, with no PyTorch."""

    def named(module, name):
        holder = sys.modules.get(module) or types.ModuleType(module)
        monkeypatch.setitem(sys.modules, module, holder)
        setattr(holder, name, type(name, (), {"__module__": module}))
        return getattr(holder, name)

    kinds = {dtype: named("torch", name) for dtype, name in STORAGES.items()}
    rebuild = named("torch._utils", "_rebuild_tensor_v2")

    def save(value, path):
        storages = []

        class Pickler(pickle.Pickler):
            def persistent_id(self, item):
                if not isinstance(item, types.SimpleNamespace):
                    return None
                storages.append(item.array)
                key = str(len(storages) - 1)
                return "storage", kinds[item.array.dtype.name], key, "cpu", item.array.size

            def reducer_override(self, item):
                if not isinstance(item, np.ndarray):
                    return NotImplemented
                array = np.ascontiguousarray(item)
                strides = tuple(step // array.itemsize for step in array.strides)
                storage = types.SimpleNamespace(array=array)
                return rebuild, (storage, 0, array.shape, strides, False, collections.OrderedDict())

        Pickler(data := io.BytesIO(), 2).dump(value)
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("dump/data.pkl", data.getvalue())
            for key, array in enumerate(storages):
                archive.writestr(f"dump/data/{key}", array.tobytes())

    return save


@pytest.fixture
def imported(step5, tmp_path, own_taps):
    """The taps that a map finds, which must all be the recorded ones."""

    def run(name):
        trace = tmp_path / "t.safetensors"
        step5("import", tmp_path / "dump", "--map", name, "--model", "synth:mini", "--out", trace)
        assert step5.check(trace)["verdict"] == "exact"
        return {tap for tap in tensor_files.load(trace) if tap in own_taps}

    return run


def each_rank(taps):
    """For two ranks in two passes: getters of a whole tap, and of the share of fused ones."""
    for rank in range(2):
        for step, rows in enumerate(PASSES):

            def whole(layer, name, rows=rows):
                return taps[name if layer is None else f"layers.{layer}.{name}"][rows]

            def fused(layer, *names, copied=(), rank=rank, whole=whole):
                flat = {n: whole(layer, n).reshape(len(whole(layer, n)), -1) for n in names}
                shares = [v if n in copied else np.split(v, 2, 1)[rank] for n, v in flat.items()]
                return np.concatenate(shares, 1)

            yield rank, step, whole, fused


def feed_forward(taps, whole, layer):
    return whole(layer, "mlp_out" if f"layers.{layer}.mlp_out" in taps else "ffn_out")


def test_vllm(own_taps, torch_save, imported, tmp_path):
    qkv, indexer = ["q_proj", "k_proj", "v_proj"], ["index_q_proj", "index_k_proj", "index_z"]
    for rank, step, whole, fused in each_rank(own_taps):
        outputs = {"input_ids": whole(None, "tokens")}
        for layer in LAYERS:
            name = f"language_model.model.layers.{layer}"
            outputs[name] = feed_forward(own_taps, whole, layer), whole(layer, "attn_residual")
            if layer % 4 == 3:
                projection = fused(layer, *qkv, *indexer, "g_proj", copied=indexer[1:])
                outputs[name + ".self_attn.qkv_indexer_proj"] = projection, None
            else:
                outputs[name + ".self_attn.qkvg_proj"] = fused(layer, *qkv, "g_proj"), None
        torch_save(outputs, tmp_path / f"dump/rank{rank}/pass{step}.pt")
    assert imported("vllm") >= {"layers.7.out", "layers.3.index_z", "layers.0.g_proj"}


def test_sglangs_hook(own_taps, torch_save, imported, tmp_path):
    for rank, step, whole, fused in each_rank(own_taps):
        outputs = {
            "model.forward_batch_info.input_ids": whole(None, "tokens"),
            "model.forward_batch_info.positions": np.arange(44, dtype=np.int32)[PASSES[step]],
            "model.embed_tokens": whole(None, "embed"),
            "model.layers.0.input_layernorm": whole(0, "attn_norm"),
        }
        for layer in LAYERS[1:]:
            name = f"model.layers.{layer}."
            outputs[name + "input_layernorm"] = [whole(layer, "attn_norm"), whole(layer - 1, "out")]
            outputs[name + "self_attn.qkv_proj"] = fused(layer, "q_proj", "k_proj", "v_proj")
        torch_save(outputs, tmp_path / f"dump/TP{rank}_PP0_Rank{rank}_pid9{rank}/Pass{step:05}.pt")
    assert imported("sglang-hook") >= {"layers.0.attn_norm", "layers.6.out", "layers.7.v_proj"}


def test_sglangs_dumper(own_taps, torch_save, imported, tmp_path):
    for rank, step, whole, fused in each_rank(own_taps):
        values = {"embed_tokens.inputs.0": whole(None, "tokens")}
        for layer in LAYERS:
            name = f"layers.{layer}."
            values[name + "self_attn.inputs.hidden_states"] = whole(layer, "attn_norm")
            values[name + "self_attn.o_proj.inputs.0"] = fused(layer, "attn_gated")
            if layer > 0:
                values[name + "input_layernorm.output.1"] = whole(layer - 1, "out")
        for index, (name, value) in enumerate(values.items()):
            tags = f"step={step}___rank={rank}___dump_index={index}"
            file = f"dump/{tags}___name=non_intrusive__model.{name}___recompute_status=disabled.pt"
            torch_save({"value": value, "meta": {"step": step}}, tmp_path / file)
    assert imported("sglang-dumper") >= {
        "layers.0.attn_norm",
        "layers.6.out",
        "layers.7.attn_gated",
    }


def test_transformers(own_taps, imported, tmp_path):
    text = "Step3p7ForConditionalGeneration.model.language_model."
    values = {text + "embed_tokens_inputs_args_0": own_taps["tokens"]}
    values["Step3p7ForConditionalGeneration.lm_head_outputs"] = own_taps["logits"]
    for layer in LAYERS:
        norm = f"{text}layers.{layer}.input_layernorm"
        values[norm + "_outputs"] = own_taps[f"layers.{layer}.attn_norm"]
        values[norm + "_inputs_args_0"] = own_taps[f"layers.{layer - 1}.out" if layer else "embed"]
    for name, value in values.items():
        tensor_files.save({"data": value[None]}, tmp_path / f"dump/{name}.safetensors")
    assert imported("transformers") >= {"layers.6.out", "layers.7.attn_norm", "logits"}


def test_cuteafd_whose_logits_end_one_position_early(step5, own_taps, imported, tmp_path):
    rows = tmp_path / "rows.safetensors"
    tokens = "--model", "synth:mini", "--random-tokens", 44
    step5("record", *tokens, "--taps", "logits", "--rows", "41,42", "--out", rows)
    (dump := tmp_path / "dump").mkdir()
    own_taps["tokens"].astype(np.uint32).tofile(dump / "tokens.bin")
    tensor_files.load(rows)["logits"].view(BF16).astype(np.float32).tofile(dump / "logits.bin")
    for layer in LAYERS:
        own_taps[f"layers.{layer}.out"].tofile(dump / f"layer{layer:02}.bin")
    assert imported("cuteafd") >= {"layers.7.out", "logits"}


def test_an_unknown_name_lists_the_maps(step5, tmp_path):
    options = "--model", "synth:mini", "--out", tmp_path / "t.safetensors"
    complaint = step5.refusal("import", tmp_path, "--map", "sglang", *options)
    assert "sglang-dumper, sglang-hook, transformers, vllm" in complaint
