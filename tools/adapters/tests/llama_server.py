"""Makes a probe's GGUF, plants a mistake in it if one is named, and becomes stock llama-server."""

import os
import subprocess
import sys

import gguf


def setting(key, value):
    def plant(reader):
        field = reader.fields[f"step35.{key}"]
        for part in field.data:
            field.parts[part][:] = value

    return plant


def tensor(reader, name):
    """Of the last layer. A layer without it gives one that nothing reads."""
    last = reader.fields["step35.block_count"].contents() - 1
    found = (each.data for each in reader.tensors if each.name == f"blk.{last}.{name}")
    return next(found, reader.tensors[0].data[:0].copy())


def without_one(reader):
    tensor(reader, "ffn_norm.weight")[:] -= 1


def zeroed_bias(reader):
    tensor(reader, "exp_probs_b.bias")[:] = 0


def exchanged(reader):
    gate, up = (tensor(reader, f"ffn_{name}_exps.weight") for name in ("gate", "up"))
    gate[:], up[:] = up.copy(), gate.copy()


MISTAKES = {
    "window-plus-one": setting("attention.sliding_window", 25),
    "window-minus-one": setting("attention.sliding_window", 23),
    "rope-over-96": setting("rope.dimension_count", 192),
    "theta": setting("rope.freq_base", 5e6),
    "routed-scale": setting("expert_weights_scale", 2.5),
    "no-clamp": setting("swiglu_clamp_exp", 1e9),
    "norm-without-one": without_one,
    "zeroed-bias": zeroed_bias,
    "gate-and-up-exchanged": exchanged,
}


def plant(mistake, path):
    reader = gguf.GGUFReader(path, "r+")
    MISTAKES[mistake](reader)
    reader.data.flush()


if __name__ == "__main__":
    adapter, server, model, port, *mistakes = sys.argv[1:]
    subprocess.run([adapter, "--gguf", model + ".gguf", model], check=True)
    for name in mistakes:
        plant(name, model + ".gguf")
    os.execv(server, [server, "-m", model + ".gguf", "--port", port, "--threads", "2"])
