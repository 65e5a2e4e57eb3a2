"""mlx-vlm's Step-3.5 model as a port. It loads and runs in its own way, and is only watched.

step5 certify -- python tools/adapters/outside/mlx_step3p5.py
"""

import argparse
import functools
import importlib.metadata
import itertools
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_vlm.models.step3p5 import language
from mlx_vlm.utils import load_model
from step3_family import argument_parser, read_config, refuse_sparse_lengths, watching

from step5_port import Job, Trace, Unsupported, serve

# A layer's modules, and the taps that their first argument and their results are.
LAYER_TAPS: dict[str, tuple[str | None, ...]] = {
    "": (None, "out"),
    ".input_layernorm": (None, "attn_norm"),
    **{f".self_attn.{x}_proj": (None, f"{x}_proj") for x in "qkvg"},
    ".self_attn.o_proj": ("attn_gated", "attn_out"),
    ".post_attention_layernorm": ("attn_residual", "ffn_norm"),
    ".mlp": (None, "ffn_out"),  # of dense layers too, where no job asks for it
    ".mlp.gate_proj": (None, "mlp_gate"),
    ".mlp.up_proj": (None, "mlp_up"),
    ".mlp.down_proj": ("mlp_act", "mlp_out"),
    ".mlp.gate.gate": (None, "router_logits"),
    ".mlp.gate": (None, "router_ids", "router_weights"),
    ".mlp.switch_mlp": (None, "expert_out"),
    ".mlp.share_expert.gate_proj": (None, "shared_gate"),
    ".mlp.share_expert.up_proj": (None, "shared_up"),
    ".mlp.share_expert.down_proj": ("shared_act", "shared_out"),
}
OUTER_TAPS = {"model.embed_tokens": "embed", "model.norm": "final_norm", "lm_head": "logits"}


@contextmanager
def record(model: Any, trace: Trace) -> Iterator[None]:
    """MLX has no hooks, so this watches the calls of each class and picks out the modules."""
    modules = dict(model.named_modules())
    taps: dict[int, list[str | None]] = {
        id(modules[name]): [None, tap] for name, tap in OUTER_TAPS.items()
    }
    for layer, (suffix, names) in itertools.product(range(len(model.layers)), LAYER_TAPS.items()):
        if (name := f"model.layers.{layer}{suffix}") in modules:
            taps[id(modules[name])] = [tap and f"layers.{layer}.{tap}" for tap in names]
    rope_calls = itertools.cycle(itertools.product(range(len(model.layers)), "qk"))
    attention_calls = itertools.cycle(range(len(model.layers)))
    ropes = [layer.self_attn.rope for layer in model.layers]

    def add(tap: str, array: Any) -> None:
        trace.add(tap, np.array(array if tap.endswith("_ids") else array.astype(mx.float32)))

    def after_module(args: tuple[Any, ...], result: Any) -> None:
        if any(args[0] is rope for rope in ropes):
            add("layers.{}.{}_rope".format(*next(rope_calls)), result.swapaxes(1, 2))
        arrays = (args[1], *(result if isinstance(result, tuple) else [result]))
        for tap, array in zip(taps.get(id(args[0]), ()), arrays, strict=False):
            if tap:
                add(tap, array)

    def after_attention(_: object, heads: Any) -> None:
        add(f"layers.{next(attention_calls)}.attn_heads", heads.swapaxes(1, 2))

    watched = [module for module in modules.values() if id(module) in taps] + ropes
    with ExitStack() as stack:
        for kind in set(map(type, watched)):
            stack.enter_context(watching(kind, "__call__", after_module))
        stack.enter_context(watching(language, "scaled_dot_product_attention", after_attention))
        yield


@functools.lru_cache(maxsize=1)
def load(folder: Path) -> Any:
    """The loader picks a model by config.json, so it gets a folder of links with another one."""
    with tempfile.TemporaryDirectory() as scratch:
        for file in folder.glob("*.safetensors*"):
            Path(scratch, file.name).symlink_to(file)
        config = read_config(folder)["text_config"] | {"model_type": "step3p5"}
        Path(scratch, "config.json").write_text(json.dumps(config))
        return load_model(Path(scratch), strict=False).language_model  # it has no indexer


def run(options: argparse.Namespace, job: Job) -> None:
    if job.experts != "bf16":
        raise Unsupported("BF16 weights only")
    if not options.any_length:
        refuse_sparse_lengths(job)
    model, (request,) = load(job.model), job.requests
    trace, cache = request.trace(), model.make_cache()
    with record(model, trace):
        for ids in request.steps(chunk=512):
            trace.feed(ids)
            hidden = model.model(mx.array([ids]), cache=cache)
        model.lm_head(hidden[:, -1:])
    trace.save(request.out)


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    versions = {name: importlib.metadata.version(name) for name in ("mlx-vlm", "mlx")}
    serve({"model": functools.partial(run, options)}, versions=versions, argv=[options.job])


if __name__ == "__main__":
    main()
