"""Gives a checkpoint of `mini` the traits of trained weights that random ones lack."""

import json

import numpy as np
import tensor_files
from numpy_port import F32
from tensor_files import E4M3

FIRST_TOKEN = 0
EMBEDDING = "model.embed_tokens.weight"

# Dimensions of the residual that are given a job, and that other weights hardly write to.
MARKER = 11  # large in the first token's embedding alone
STEADY = 77  # positive for every token from layer 0 on: the bias that a sink's queries need
MASSIVE = [40, 141, 230]  # huge for the first token from layer 1 on
RESERVED = [MARKER, STEADY, *MASSIVE]
SINK_HEADS = (0, 1, 2)  # all in the first group


def text_like_tokens(random, count, vocabulary):
    """Zipf's law, with some phrases said again. Only the first is FIRST_TOKEN."""
    words = 1 + random.permutation(vocabulary - 1)
    odds = 1 / np.arange(1, vocabulary)
    tokens = []
    while len(tokens) < count:
        if len(tokens) > 8 and random.random() < 0.1:
            start = random.integers(len(tokens) - 8)
            tokens += tokens[start : start + random.integers(2, 9)]
        else:
            tokens.append(random.choice(words, p=odds / odds.sum()))
    return np.array([FIRST_TOKEN, *tokens[: count - 1]])


def vary_sizes(weights, random):
    def factors(shape):
        """Over a range of ten, with a mean square near 1."""
        return (10 ** random.uniform(0, 1, shape) / 4.6).astype(F32)

    for name, value in sorted(weights.items()):
        if name.endswith("indexer_k_norm.weight"):
            value *= factors(value.shape)
        elif name.endswith("norm.weight"):
            value[:] = (value + 1) * factors(value.shape) - 1
        elif value.ndim > 1:
            value *= factors((*value.shape[:-1], 1))


def reserve_dimensions(weights):
    weights[EMBEDDING][:, RESERVED] *= 0.01
    for name, value in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            value[..., RESERVED, :] *= 0.01
        elif name.endswith("layernorm.weight"):
            value[RESERVED] = 0


def mlp_of(weights, layer):
    return (weights[f"model.layers.{layer}.mlp.{n}_proj.weight"] for n in ("gate", "up", "down"))


def add_steady_dimension(weights):
    """A neuron whose gate and up agree is never negative."""
    gate, up, down = mlp_of(weights, 0)
    up[:96] = gate[:96]
    down[STEADY, :96] = 0.025


def add_massive_activations(weights):
    """One neuron reads the marker, and reaches SwiGLU's limit of 49 for the first token."""
    weights[EMBEDDING][FIRST_TOKEN, MARKER] = 16
    gate, up, down = mlp_of(weights, 1)
    gate[0] = up[0] = 0
    gate[0, MARKER] = up[0, MARKER] = 2
    down[MASSIVE, 0] = [640, -560, 528]


def add_sink(weights, config, layer):
    """Queries and the first key meet in a head's last dimension, which RoPE hardly turns."""

    def w(name):
        return weights[f"model.layers.{layer}.self_attn.{name}.weight"]

    dim = config["head_dim"]
    w("q_norm")[-1] = w("k_norm")[-1] = 0.5
    w("k_proj")[dim - 1] = 0
    w("k_proj")[dim - 1, MASSIVE[0]] = 4
    for head in SINK_HEADS:
        w("q_proj")[(head + 1) * dim - 1, STEADY] = 0.6 + 0.1 * layer
    w("v_proj")[:, MASSIVE] *= 0.1  # a sink's value is small
    if config["layer_types"][layer] == "full_attention":
        # One head of the indexer keeps the first region in the first group's selection.
        w("sparse_indexer_q_norm")[-1], w("sparse_indexer_k_norm")[-1] = 0, 1
        w("sparse_indexer_k")[-1, MASSIVE[0]] = w("sparse_indexer_z")[-1, MASSIVE[0]] = 4
        w("sparse_indexer_q")[config["sparse_config"]["proxy_dim"] - 1, STEADY] = 4
        w("sparse_indexer_w")[0, STEADY] = 1


def per_element(scales):
    return scales.repeat(128, 1).repeat(128, 2)


def make_harsh(folder, seed):
    """Rewrites a checkpoint of one shard in place."""
    config = json.loads((folder / "config.json").read_text())["text_config"]
    (shard,) = folder.glob("*.safetensors")
    stored = tensor_files.load(shard)
    weights = {name: value.astype(F32) for name, value in stored.items()}
    stacks = [name for name in stored if name + "_scale_inv" in stored]
    for name in stacks:
        weights[name] *= per_element(weights.pop(name + "_scale_inv"))

    vary_sizes(weights, np.random.default_rng([seed, *b"harsh"]))
    reserve_dimensions(weights)
    add_steady_dimension(weights)
    add_massive_activations(weights)
    for layer in range(2, config["num_hidden_layers"]):
        add_sink(weights, config, layer)

    for name in stacks:
        experts, rows, _ = weights[name].shape
        blocks = np.abs(weights[name]).reshape(experts, rows // 128, 128, -1, 128)
        weights[name + "_scale_inv"] = scales = blocks.max((2, 4)) / F32(448)
        weights[name] = (weights[name] / per_element(scales)).clip(-448, 448).astype(E4M3)
    tensor_files.save({name: weights[name].astype(stored[name].dtype) for name in stored}, shard)
