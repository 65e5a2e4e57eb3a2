"""Hugging Face transformers' Step-3.7 model as a port. It loads and runs in its own way, and is
only watched.

    step5 certify -- python tools/adapters/outside/transformers_step3p7.py
"""

import argparse
import functools
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from step3_family import argument_parser, read_config, refuse_sparse_lengths, watching
from transformers.models.step3p7 import modeling_step3p7

from step5_port import Input, Job, Output, PaddedBatch, Unsupported, record, serve

TEXT = "model.language_model."
LAYER = TEXT + "layers.{n}."
# The fixtures have no vision tower. This one gets random weights and is never run.
TINY_VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def tap_map(routed_scale: float) -> dict[str, str | Input | Output]:
    def widened(tensor: torch.Tensor) -> torch.Tensor:
        """Stored as BF16, an F32 tap would stand for an interval and hide the port's rounding."""
        return tensor.float()

    def scaled(tensor: torch.Tensor) -> torch.Tensor:
        """The port scales the routed sum, where the taps have the scale in the weights."""
        return tensor * routed_scale

    layer: dict[str, str | Input | Output] = {
        "attn_norm": LAYER + "input_layernorm",
        **{f"{x}_proj": f"{LAYER}self_attn.{x}_proj" for x in "qkvg"},
        "attn_gated": Input(LAYER + "self_attn.o_proj"),
        "attn_out": LAYER + "self_attn.o_proj",
        "attn_residual": Input(LAYER + "post_attention_layernorm", convert=widened),
        "ffn_norm": LAYER + "post_attention_layernorm",
        "router_logits": Output(LAYER + "mlp.gate", 0, widened),
        "router_weights": Output(LAYER + "mlp.gate", 1, scaled),
        "router_ids": Output(LAYER + "mlp.gate", 2),
        "routed_out": Output(LAYER + "mlp.experts", convert=scaled),
        "ffn_out": Output(LAYER + "mlp", convert=widened, only=lambda mlp: hasattr(mlp, "experts")),
        "out": Output(LAYER.rstrip("."), convert=widened),
    }
    for name, module in ("mlp", LAYER + "mlp."), ("shared", LAYER + "mlp.shared_experts."):
        layer[f"{name}_gate"] = module + "gate_proj"
        layer[f"{name}_up"] = module + "up_proj"
        layer[f"{name}_act"] = Input(module + "down_proj")
        layer[f"{name}_out"] = module + "down_proj"
    outer = {"embed": TEXT + "embed_tokens", "final_norm": TEXT + "norm", "logits": "lm_head"}
    return {**outer, **{"layers.{n}." + tap: source for tap, source in layer.items()}}


@contextmanager
def record_functions(model: Any, batch: PaddedBatch) -> Iterator[None]:
    """The taps that lie inside a module's forward()."""
    layers = model.model.language_model.layers
    rope_calls = itertools.cycle(range(len(layers)))
    by_expert = torch.empty(0)

    def after_rope(_: object, rotated: tuple[torch.Tensor, torch.Tensor]) -> None:
        layer = next(rope_calls)
        for name, heads in zip(("q_rope", "k_rope"), rotated, strict=True):
            batch.add(f"layers.{layer}.{name}", heads.transpose(1, 2))

    def attention_for(implementation: Any) -> Any:
        def attend(module: Any, *args: object, **kwargs: object) -> object:
            result = implementation(module, *args, **kwargs)
            batch.add(f"layers.{module.layer_idx}.attn_heads", result[0])
            return result

        return attend

    def before_experts(_: object, args: tuple[torch.Tensor, ...]) -> None:
        nonlocal by_expert
        by_expert = torch.sort(args[1].reshape(-1)).indices  # as grouped_mm orders its rows

    def after_swiglu(layer: int, args: tuple[torch.Tensor], act: torch.Tensor) -> None:
        slots = model.config.text_config.num_experts_per_tok
        for name, rows in zip(("gate", "up", "act"), (*args[0].chunk(2, -1), act), strict=True):
            by_token = rows[by_expert.argsort()].unflatten(0, (-1, slots))
            batch.add(f"layers.{layer}.expert_{name}", by_token)

    with ExitStack() as stack:
        stack.enter_context(watching(modeling_step3p7, "apply_rotary_pos_emb", after_rope))
        functions = modeling_step3p7.ALL_ATTENTION_FUNCTIONS
        name = model.config._attn_implementation
        chosen = functions.get_interface(name, modeling_step3p7.eager_attention_forward)
        functions[name] = attention_for(chosen)
        stack.callback(functions.pop, name)
        for index, layer in enumerate(layers):
            if experts := getattr(layer.mlp, "experts", None):
                stack.enter_context(experts.register_forward_pre_hook(before_experts))
                look = functools.partial(after_swiglu, index)
                stack.enter_context(watching(experts, "_apply_gate", look))
        yield


@functools.lru_cache(maxsize=1)
def load(folder: Path, dtype: str, attention: str) -> Any:
    stored = read_config(folder)
    config = transformers.Step3p7Config(
        text_config=stored["text_config"], vision_config=TINY_VISION
    )
    if "quantization_config" in stored:
        config.quantization_config = stored["quantization_config"]
    model, report = transformers.Step3p7ForConditionalGeneration.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        attn_implementation=attention,
        experts_implementation="grouped_mm",
        output_loading_info=True,
    )
    if missing := [name for name in report["missing_keys"] if name.startswith((TEXT, "lm_head"))]:
        raise RuntimeError(f"transformers did not load {sorted(missing)}")
    print("transformers left unused:", *sorted(report["unexpected_keys"]), sep="\n  ")
    return model


def run(options: argparse.Namespace, job: Job) -> None:
    """All sequences go through each pass together, padded on the left."""
    if job.experts == "nvfp4":
        raise Unsupported("no NVFP4 weights")
    if not options.any_length:
        refuse_sparse_lengths(job)
    model = load(job.model, options.dtype, options.attention)
    traces = [request.trace() for request in job.requests]
    batch = PaddedBatch(traces)
    taps = tap_map(model.config.text_config.moe_router_scaling_factor)

    mask, cache = torch.zeros(len(traces), 0, dtype=torch.long), None
    steps = itertools.zip_longest(*(request.steps() for request in job.requests), fillvalue=[])
    with torch.inference_mode(), record(model, taps, batch), record_functions(model, batch):
        for step in steps:
            width = max(map(len, step))
            padded = torch.tensor([[-1] * (width - len(ids)) + ids for ids in step])
            tokens, real = padded.clamp(min=0), (padded >= 0).long()
            mask = torch.cat([mask, real], 1)
            batch.feed(tokens, real)
            cache = model(
                input_ids=tokens,
                attention_mask=mask,
                position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, -width:],
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            ).cache
    for request, trace in zip(job.requests, traces, strict=True):
        trace.save(request.out)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()  # else the vision tower fills the log
    transformers.logging.disable_progress_bar()
    handler = functools.partial(run, options)
    versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
    serve({"model": handler, "batch": handler}, versions=versions, argv=[options.job])


if __name__ == "__main__":
    main()
