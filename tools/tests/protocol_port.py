"""The NumPy port behind the port protocol, with faults and limits on request."""

import argparse
import copy
import functools
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import tensor_files
from numpy_port import F32, Port
from quantised_port import QuantisedPort

COMMAND = (sys.executable, "-B", __file__)
NORM = "model.layers.0.input_layernorm.weight"
FUSED = ("layers.1.mlp_gate", "layers.1.mlp_up")


def one_element(port, x):
    x[33, 2, 100] += 0.25


def one_expert(port, x):
    x[port.taps["layers.4.router_ids"] == 17] *= -1


def stale_cache_row(port, x):
    x[50] = x[49]


def in_decode(port, x):
    x[port.prefill :, 0] = 0


def past_a_length(port, x):
    if port.length > 60:
        x *= 2


def in_a_fused_kernel(port, x):
    if not set(FUSED) & set(port.wanted):
        x *= 2


def not_a_number(port, x):
    x[9, 3] = np.nan


def at_random(port, x):
    x[:] = np.nextafter(x, np.random.default_rng().choice(F32([-99, 99]), x.shape))


# Each is the tap that it changes, how, and the fewest tokens with which it can.
FAULTS = {
    "one-element": ("layers.5.expert_out", one_element, 34),
    "one-expert": ("layers.4.expert_up", one_expert, 1),
    "stale-cache-row": ("layers.1.k_rope", stale_cache_row, 51),
    "decode-only": ("layers.2.attn_gated", in_decode, 1),
    "past-a-length": ("layers.6.attn_out", past_a_length, 1),
    "fused": ("layers.1.mlp_act", in_a_fused_kernel, 1),
    "nan": ("layers.2.ffn_norm", not_a_number, 10),
    "unrepeatable": ("layers.3.ffn_out", at_random, 1),
}


class FaultyPort(Port):
    def __init__(self, folder, fault):
        super().__init__(folder)
        self.fault = FAULTS.get(fault)

    def tap(self, name, value):
        if self.fault and self.fault[0] == self.prefix + name and len(value) >= self.fault[2]:
            self.fault[1](self, value)
        return super().tap(name, value)


@functools.lru_cache(1)
def load(folder, fault, quantised):
    return QuantisedPort(Path(folder)) if quantised else FaultyPort(Path(folder), fault)


def run_model(job, options, reply):
    port = load(job["model"], options.fault, options.quantised)
    if options.norm_without_one:
        port = copy.copy(port)
        port.weights = port.weights | {NORM: port.weights[NORM] - 1}
    tokens = job["tokens"]
    port.prefill, port.length, port.wanted = job["prefill"], len(tokens), job["taps"]
    layers = len(port.config["layer_types"])
    port.config["num_hidden_layers"] = min(layers, (job["last_layer"] or layers) + 1)
    taps = port.run(tokens + [0] * (8 - len(tokens)))  # its indexer needs one region
    taps = {name: value[: len(tokens)] for name, value in taps.items()}
    if len(tokens) < 8:
        head = port.weights["lm_head.weight"].astype(F32)
        taps["logits"] = port.bf(port.product("logits", taps["final_norm"][-1:], head))

    wanted = [name.replace("regions", "region_ids") for name in job["taps"]]
    given = {name: taps[name] for name in wanted if name.endswith(tuple(options.taps))}
    if options.partial:
        given = {name: value[-1:] for name, value in given.items()}
    tokens = tokens[::-1] if options.other_tokens else tokens
    tensor_files.save({"tokens": np.array(tokens), **given}, Path(job["out"]))

    if options.quantised:
        reply["weights"] = "own.safetensors"
        tensor_files.save(port.matrices, Path(job["out"]).with_name(reply["weights"]))
    if options.norm_without_one:
        reply["weights"] = "own.safetensors"
        tensor_files.save({NORM: port.weights[NORM]}, Path(job["out"]).with_name(reply["weights"]))
    if options.spoilt_weights:
        reply["weights"] = "own.safetensors"
        spoilt = {NORM: np.full(256, np.nan, F32)}
        tensor_files.save(spoilt, Path(job["out"]).with_name(reply["weights"]))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("job")
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--taps", type=lambda text: text.split(","), default=[""])
    parser.add_argument("--max-tokens", type=int, default=600)
    for flag in ("quantised", "partial", "other-tokens", "spoilt-weights", "norm-without-one"):
        parser.add_argument("--" + flag, action="store_true")
    options = parser.parse_args()

    for path in itertools.chain([options.job], sys.stdin):
        job = json.loads(Path(path.rstrip("\n")).read_text())
        reply = {"id": job["id"], "status": "done", "more": True}
        reply["versions"] = {"numpy": np.__version__}
        if job["kind"] != "model" or job["experts"] == "nvfp4":
            reply |= {"status": "unsupported", "reason": "single requests in BF16 or FP8 only"}
        elif len(job["tokens"]) > options.max_tokens:
            reply |= {"status": "unsupported", "reason": f"at most {options.max_tokens} tokens"}
        else:
            run_model(job, options, reply)
        Path(job["reply"]).write_text(json.dumps(reply))


if __name__ == "__main__":
    main()
