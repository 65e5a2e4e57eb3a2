#!/usr/bin/env python3
"""A port in PyTorch that runs a fixture's synthetic weights and writes traces for `step5 check`.

A fault is confined to its layer L. F is a factor.

  routed:L:F  shared:L:F  mlp:L:F  attention:L:F   scale that addend of the residual
  head:L:H:F  expert:L:E:F                         scale the output of one head or expert
  stale-row:L:P                the cached key and value of position P are those of P - 1
  last-block:L:TAP:N           the product that makes TAP ignores its last N inputs
  dense-past-topk:L            attention ignores the indexer
  score-no-relu:L              region scores lack their ReLU
  regions-current-in-budget:L  only topk - 1 past regions are kept
  last-slot-dropped:L          the routed sum lacks the expert with the lowest score
"""

import argparse
import json
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch_model import Fault, Layer, finish
from torch_weights import Weights, random_tokens

# For each part of a layer: its faults with what follows their L, and the taps that are products.
FAULTS: dict[str, dict[str, list[str]]] = {
    "attention": {
        "attention": ["factor"],
        "head": ["number", "factor"],
        "stale-row": ["number"],
        "last-block": ["tap", "number"],
    },
    "indexer": {"dense-past-topk": [], "score-no-relu": [], "regions-current-in-budget": []},
    "dense": {"mlp": ["factor"]},
    "moe": {
        "routed": ["factor"],
        "shared": ["factor"],
        "expert": ["number", "factor"],
        "last-slot-dropped": [],
    },
}
PRODUCTS = {
    "attention": "q_proj k_proj v_proj g_proj attn_out",
    "indexer": "index_q_proj index_k_proj index_z index_weights",
    "dense": "mlp_gate mlp_up mlp_out",
    "moe": "router_logits expert_gate expert_up expert_out shared_gate shared_up shared_out",
}


def parse_fault(spec: str, config: dict[str, Any], tokens: int) -> Fault:
    """Refuses a fault that has no place in its layer: its trace would pass for a missed one."""
    kind, layer_text, *values = spec.split(":")
    layer = int(layer_text)
    if not 0 <= layer < config["num_hidden_layers"]:
        raise ValueError(f"there is no layer {layer}")
    parts = ["attention", "moe" if layer in config["moe_layer_list"] else "dense"]
    if config["layer_types"][layer] == "full_attention":
        parts.append("indexer")
    kinds = {name: fields for part in parts for name, fields in FAULTS[part].items()}
    if kind not in kinds:
        raise ValueError(f"layer {layer} can have {', '.join(kinds)}")
    if len(values) != len(kinds[kind]):
        raise ValueError(f"expected {':'.join([kind, 'layer', *kinds[kind]])}")
    given = dict(zip(kinds[kind], values, strict=True))
    tap, number = given.get("tap", ""), int(given.get("number", 0))
    products = " ".join(PRODUCTS[part] for part in parts).split()
    if kind == "last-block" and tap not in products:
        raise ValueError(f"the products of layer {layer} are {', '.join(products)}")
    numbers = {
        "head": range(config["num_attention_heads"]),
        "expert": range(config["moe_num_experts"]),
        "stale-row": range(1, tokens),
        "last-block": range(1, sys.maxsize),
    }
    if kind in numbers and number not in numbers[kind]:
        raise ValueError(f"{number} is out of range")
    return Fault(kind, layer, tap, number, float(given.get("factor", 1)))


@dataclass
class Run:
    path: Path
    faults: list[Fault]
    all_taps: bool
    residual: torch.Tensor = None
    taps: dict[str, torch.Tensor] = field(default_factory=dict)
    # Runs that equal this one until the layer of their last fault.
    branches: list["Run"] = field(default_factory=list)

    def record(self, name: str, value: torch.Tensor) -> None:
        if self.all_taps or name.endswith(".out") or name in ("tokens", "final_norm", "logits"):
            self.taps[name] = value.to("cpu", copy=True).contiguous()

    def branch_at(self, layer: int) -> list["Run"]:
        return [
            replace(branch, residual=self.residual, taps=dict(self.taps))
            for branch in self.branches
            if branch.faults[-1].layer == layer
        ]


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Any], dict[int, Run]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("config", type=Path, help="a fixture's config, such as fixtures/configs/mini.json")
    add("--seed", type=int, default=1, help="of the weights")
    add("--tokens", type=int, required=True, metavar="N")
    add("--token-seed", type=int, nargs="+", default=[1], metavar="T", help="{seed} in a path")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("-o", "--out", required=True, metavar="TRACE")
    add("--taps", choices=["outputs", "all"], default="outputs")
    add("--fault", nargs="+", action="extend", default=[], metavar="SPEC", help="in every trace")
    add("--also", action="append", default=[], metavar="PATH=SPEC", help="one more, with a fault")
    add("--threads", type=int, default=1, metavar="N", help="on the CPU")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be positive")
    top = json.loads(arguments.config.read_text())
    config = top | top.get("text_config", {})

    def fault(spec: str) -> Fault:
        try:
            return parse_fault(spec, config, arguments.tokens)
        except ValueError as error:
            parser.error(f"fault {spec}: {error}")

    paths: set[Path] = set()

    def run(pattern: str, seed: int, specs: list[str]) -> Run:
        path = Path(pattern.replace("{seed}", str(seed)))
        if path in paths:
            parser.error(f"two traces would go to {path}; several token seeds need {{seed}}")
        paths.add(path)
        return Run(path, [fault(spec) for spec in specs], arguments.taps == "all")

    trunks = {}
    for seed in arguments.token_seed:
        trunks[seed] = run(arguments.out, seed, arguments.fault)
        for also in arguments.also:
            pattern, _, spec = also.rpartition("=")
            if not pattern:
                parser.error(f"--also {also}: expected PATH=SPEC")
            trunks[seed].branches.append(run(pattern, seed, [*arguments.fault, spec]))
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    return arguments, config, trunks


def main() -> None:
    arguments, config, trunks = parse_arguments()
    torch.set_num_threads(arguments.threads)
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_tf32 = False
    started = time.monotonic()

    def report(text: str) -> None:
        print(f"{time.monotonic() - started:7.1f} s  {text}", file=sys.stderr)

    weights = Weights(config, arguments.seed, arguments.device)
    for seed, run in trunks.items():
        tokens = random_tokens(seed, arguments.tokens, config["vocab_size"])
        run.residual = weights.embed(tokens).float()
        run.record("tokens", tokens)
        run.record("embed", run.residual)

    runs = list(trunks.values())
    for layer in range(config["num_hidden_layers"]):
        runs += [branch for trunk in trunks.values() for branch in trunk.branch_at(layer)]
        for run in runs:
            run.residual = Layer(weights, layer, run.faults, run.record)(run.residual)
        weights.forget()
        report(f"layer {layer}")

    for run in runs:
        final_norm, logits = finish(weights, run.residual)
        run.record("final_norm", final_norm)
        run.record("logits", logits)
        save_file(run.taps, str(run.path))
        run.taps.clear()
        report(f"wrote {run.path}")


if __name__ == "__main__":
    main()
