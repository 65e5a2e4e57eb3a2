"""The vision tower of Hugging Face transformers' Step-3.7 model as a port. It loads and runs in its
own way, and is only watched.

    step5 certify --areas vision -- python tools/adapters/outside/transformers_tower.py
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
from step3_family import read_config, watching
from transformers.models.step3p7 import modeling_step3p7

from step5_port import Input, Job, Output, Trace, record, serve

TOWER = "model.vision_model."
BLOCK = TOWER + "layers.{n}."


def by_patch(grid: torch.Tensor) -> torch.Tensor:
    return grid[0].flatten(1).T


def in_pairs(heads: torch.Tensor) -> torch.Tensor:
    """transformers reorders the rows of q and k as it loads them, from adjacent pairs to halves."""
    return heads.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)


TAPS: dict[str, str | Input | Output] = {
    "vision.patch_embed": Output(TOWER + "embeddings.patch_embedding", convert=by_patch),
    "vision.positioned": TOWER + "embeddings",
    "vision.pre_norm": TOWER + "pre_layernorm",
    "vision.{n}.attn_norm": BLOCK + "layernorm_before",
    "vision.{n}.attn_heads": Input(BLOCK + "self_attn.out_proj"),
    "vision.{n}.attn_out": BLOCK + "self_attn.out_proj",
    "vision.{n}.attn_residual": Input(BLOCK + "layernorm_after"),
    "vision.{n}.ffn_norm": BLOCK + "layernorm_after",
    "vision.{n}.mlp_up": BLOCK + "mlp.fc1",
    "vision.{n}.mlp_act": Input(BLOCK + "mlp.fc2"),
    "vision.{n}.mlp_out": BLOCK + "mlp.fc2",
    "vision.{n}.out": BLOCK.rstrip("."),
    "vision.down1": Output(TOWER + "downsampler1", convert=by_patch),
    "vision.down2": Output(TOWER + "downsampler2", convert=by_patch),
    "vision.image_rows": "model.multi_modal_projector",
}


@contextmanager
def record_rope(blocks: Any, trace: Trace) -> Iterator[None]:
    """The taps that lie inside the attention's forward()."""
    numbers = itertools.count()
    values: list[torch.Tensor] = []

    def after_rope(args: tuple[torch.Tensor, ...], rotated: tuple[torch.Tensor, ...]) -> None:
        block = f"vision.{next(numbers)}."
        thirds = [in_pairs(args[0]).flatten(2), in_pairs(args[1]).flatten(2), values.pop()]
        trace.add(block + "qkv", torch.cat(thirds, -1))
        for name, heads in zip(("q_rope", "k_rope"), rotated, strict=True):
            trace.add(block + name, in_pairs(heads))

    with ExitStack() as stack:
        stack.enter_context(watching(modeling_step3p7, "apply_rotary_pos_emb_vision", after_rope))
        for block in blocks:
            hook = block.self_attn.v_proj.register_forward_hook(lambda _m, _x, v: values.append(v))
            stack.enter_context(hook)
        yield


@functools.lru_cache(maxsize=1)
def load(folder: Path, dtype: str, attention: str) -> Any:
    """With a text model of no layers, which is never run."""
    stored = read_config(folder)
    text = {key: stored["text_config"][key] for key in ("hidden_size", "vocab_size")}
    config = transformers.Step3p7Config(
        text_config=text | {"num_hidden_layers": 0}, vision_config=stored["vision_config"]
    )
    model, report = transformers.Step3p7ForConditionalGeneration.from_pretrained(
        folder, config=config, dtype=dtype, attn_implementation=attention, output_loading_info=True
    )
    if report["missing_keys"]:
        raise RuntimeError(f"transformers did not load {sorted(report['missing_keys'])}")
    return model


def run(options: argparse.Namespace, job: Job) -> None:
    model = load(job.model, options.dtype, options.attention)
    tower, (request,) = model.model.vision_model, job.requests
    trace = request.trace()
    with torch.inference_mode(), record(model, TAPS, trace), record_rope(tower.layers, trace):
        rows = tower(torch.from_numpy(request.image())[None]).last_hidden_state
        model.model.multi_modal_projector(rows)
    trace.save(request.out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", help="added by the harness")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()  # else the text model's tensors fill the log
    transformers.logging.disable_progress_bar()
    versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
    serve({"vision": functools.partial(run, options)}, versions=versions, argv=[options.job])


if __name__ == "__main__":
    main()
