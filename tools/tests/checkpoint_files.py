"""Checkpoint folders made without step5: small ones with values, and sparse ones of any size."""

import json
import math
import struct

import numpy as np
import safetensors
from tensor_files import TYPES as FLOAT_TYPES

TYPES = FLOAT_TYPES | {"U8": np.uint8}
INDEX = "model.safetensors.index.json"


def small_config(hidden=144, width=160):
    """Layer 0 has FP8 experts, layer 1 has BF16 experts, and layer 2 is dense."""
    text = {
        "hidden_size": hidden,
        "intermediate_size": 16,
        "vocab_size": 24,
        "num_hidden_layers": 3,
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "sliding_window": 4,
        "num_attention_heads": 2,
        "num_attention_groups": 1,
        "head_dim": 8,
        "rope_theta": 10000,
        "layer_types": "sliding_attention",
        "partial_rotary_factors": 1.0,
        "swiglu_limits": 7.0,
        "swiglu_limits_shared": 7.0,
        "moe_layer_list": [0, 1],
        "moe_num_experts": 3,
        "moe_top_k": 2,
        "moe_intermediate_size": width,
        "share_expert_dim": 16,
        "moe_router_scaling_factor": 3.0,
    }
    kept = [f"model.layers.1.moe.experts.{name}_weight" for name in ("w13", "w2")]
    return {
        "text_config": text,
        "quantization_config": {"quant_method": "fp8", "modules_to_not_convert": kept},
    }


def feed_forward(width, hidden):
    return {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}


def layer_specs(config, layer):
    c = config["text_config"]
    hidden, heads, dim = c["hidden_size"], c["num_attention_heads"], c["head_dim"]
    keys = c["num_attention_groups"] * dim
    for name in ("input_layernorm", "post_attention_layernorm"):
        yield f"{name}.weight", "F32", (hidden,)
    for name, outputs in {"q": heads * dim, "k": keys, "v": keys, "g": heads}.items():
        yield f"self_attn.{name}_proj.weight", "BF16", (outputs, hidden)
    yield "self_attn.o_proj.weight", "BF16", (hidden, heads * dim)
    for name in "qk":
        yield f"self_attn.{name}_norm.weight", "F32", (dim,)
    if c["layer_types"][layer] == "full_attention":
        count, proxy = (c["sparse_config"][k] for k in ("sparse_indexer_num_heads", "proxy_dim"))
        for name, outputs in {"q": count * proxy, "k": proxy, "z": proxy}.items():
            yield f"self_attn.sparse_indexer_{name}.weight", "BF16", (outputs, hidden)
        yield "self_attn.sparse_indexer_w.weight", "F32", (count, hidden)
        for name in ("q_norm.weight", "k_norm.weight", "k_norm.bias"):
            yield f"self_attn.sparse_indexer_{name}", "F32", (proxy,)
        yield "self_attn.ssmax_s", "F32", (heads,)

    moe = layer in c["moe_layer_list"]
    width = c["share_expert_dim" if moe else "intermediate_size"]
    for name, shape in feed_forward(width, hidden).items():
        yield f"{'share_expert' if moe else 'mlp'}.{name}.weight", "BF16", shape
    if not moe:
        return
    experts = c["moe_num_experts"]
    yield "moe.gate.weight", "BF16", (experts, hidden)
    yield "moe.router_bias", "F32", (experts,)
    kept = config["quantization_config"]["modules_to_not_convert"]
    fp8 = f"model.layers.{layer}.moe.experts.w13_weight" not in kept
    for name, shape in feed_forward(c["moe_intermediate_size"], hidden).items():
        yield f"moe.{name}.weight", "F8_E4M3" if fp8 else "BF16", (experts, *shape)
        if fp8:
            yield f"moe.{name}.weight_scale_inv", "F32", (experts, *(-(-n // 128) for n in shape))


def specs_of(config):
    """{name: (type, shape)}, with a little of a vision tower and of a prediction layer."""
    c = config["text_config"]
    layers, hidden = c["num_hidden_layers"], c["hidden_size"]
    specs = {"model.embed_tokens.weight": ("BF16", (c["vocab_size"], hidden))}
    for layer in range(layers):
        for name, *spec in layer_specs(config, layer):
            specs[f"model.layers.{layer}.{name}"] = tuple(spec)
    return specs | {
        "model.norm.weight": ("F32", (hidden,)),
        "lm_head.weight": specs["model.embed_tokens.weight"],
        f"model.layers.{layers}.eh_proj.weight": ("BF16", (4, hidden)),
        "vision_model.conv1.weight": ("BF16", (2, 3, 4, 4)),
        "vision_model.empty": ("F32", (0, 3)),
        "vision_model.scalar": ("F32", ()),
    }


def drawn(name, kind, shape, random):
    values = np.array(random.standard_normal(shape))
    if name.endswith("_scale_inv"):
        values = (1 + abs(values)) / 1000
    return np.array(values * (60 if kind == "F8_E4M3" else 0.1)).astype(TYPES[kind])


def write_shard(path, specs, values=None):
    """Without values, the data is a hole in the file."""
    header, offset = {}, 0
    for name, (kind, shape) in specs.items():
        end = offset + math.prod(shape) * np.dtype(TYPES[kind]).itemsize
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in specs if values else ():
            file.write(values[name].tobytes())
        file.truncate(8 + len(text) + offset)


def write(folder, config, specs, values=None, shards=7):
    """Deals the tensors out like cards, so that no stack is with its scales or its partner."""
    folder.mkdir()
    shard_of = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(specs)}
    for shard in set(shard_of.values()):
        write_shard(
            folder / shard, {n: s for n, s in specs.items() if shard_of[n] == shard}, values
        )
    (folder / INDEX).write_text(json.dumps({"weight_map": shard_of}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_small(folder, edit=None, config=None, seed=1, shards=7):
    config = config or small_config()
    specs = specs_of(config)
    random = np.random.default_rng(seed)
    values = {name: drawn(name, *spec, random) for name, spec in specs.items()}
    if edit:
        edit(values)
    return write(folder, config, specs, values, shards)


def weight_map(folder):
    return json.loads((folder / INDEX).read_text())["weight_map"]


def load(folder):
    """Every tensor that the index lists."""
    shard_of = weight_map(folder)
    return {
        name: np.frombuffer(bytes(item["data"]), TYPES[item["dtype"]]).reshape(item["shape"])
        for shard in set(shard_of.values())
        for name, item in safetensors.deserialize((folder / shard).read_bytes())
        if shard_of.get(name) == shard
    }


def edit_json(path, edit):
    value = json.loads(path.read_text())
    edit(value)
    path.write_text(json.dumps(value))


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
