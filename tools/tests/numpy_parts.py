"""The prediction stages and the vision tower in NumPy, with faults seeded by their own code.

As a program it answers jobs of the kinds mtp, images and vision.
"""

import argparse
import functools
import itertools
import json
import math
import sys
from pathlib import Path

import numpy as np
import tensor_files
from numpy_port import F32, Port, rounding_to, sigmoid
from tensor_files import BF16

from step5_port import Unsupported, serve

PACKAGE = Path(__file__).parents[1] / "adapters/python"
COMMAND = ("env", f"PYTHONPATH={PACKAGE}", sys.executable, "-B", __file__)
bf = rounding_to(BF16)

# Each fault, and the first tap that shows it.
STAGE_FAULTS = {
    "mtp-token-shift": "mtp.0.embed_norm",
    "mtp-first-row-zeroed": "mtp.0.embed_norm",
    "mtp-hidden-normed": "mtp.0.hidden_norm",
    "mtp-state-normed": "mtp.1.hidden_norm",
    "mtp-state-from-main": "mtp.1.hidden_norm",
    "mtp-concat-reversed": "mtp.0.input",
    "mtp-lm-head": "mtp.0.logits",
}
TOWER_FAULTS = {
    "vision-patch-order": "vision.patch_embed",
    "vision-positions-corner": "vision.positioned",
    "vision-positions-aligned": "vision.positioned",
    "vision-norm-plus-one": "vision.pre_norm",
    "vision-norm-rms": "vision.pre_norm",
    "vision-bias-missing": "vision.0.qkv",
    "vision-axes-swapped": "vision.0.q_rope",
    "vision-rope-halves": "vision.0.q_rope",
    "vision-rope-stretched": "vision.0.q_rope",
    "vision-causal": "vision.0.attn_heads",
    "vision-scale-missing": "vision.0.attn_scaled",
    "vision-gelu": "vision.0.mlp_act",
    "vision-window-order": "vision.down1",
    "vision-padding": "vision.down1",
}


class StagePort(Port):
    """`shift(stage)` is added to a stage's positions, and `slip` to a shifted token's."""

    def __init__(self, folder):
        super().__init__(folder)
        config = json.loads((folder / "config.json").read_text())
        self.placeholder = config.get("image_token_id", 128001)

    def run(self, tokens, fault=None, *, images=None, shift=lambda _: 0, slip=-1):
        self.begin(tokens)
        self.shift, self.stage = shift, None
        embeds = self.weights["model.embed_tokens.weight"][tokens].astype(F32)
        if images is not None:
            self.taps["image_rows"] = images
            embeds[np.asarray(tokens) == self.placeholder] = bf(images)
        r = self.tap("embed", embeds)
        layers = self.config["num_hidden_layers"]
        for layer in range(layers):
            r = self.run_layer(layer, r)
        self.prefix = ""
        self.head(r)
        main = r
        if fault == "mtp-hidden-normed":
            r = self.taps["final_norm"]
        for stage in range(min(self.config["num_nextn_predict_layers"], len(tokens) - 1)):
            ahead = stage + 1 + (slip if fault == "mtp-token-shift" else 0)
            following = np.roll(embeds, -ahead, 0)[: len(tokens) - stage - 1]
            if fault == "mtp-first-row-zeroed":
                following[0] = 0
            previous = main if fault == "mtp-state-from-main" else r
            r = self.run_stage(stage, following, previous[: len(following)], fault)
            if fault == "mtp-state-normed":
                r = self.taps[f"mtp.{stage}.final_norm"]
        return self.taps

    def run_stage(self, stage, embeds, previous, fault):
        self.stage, layer = stage, self.config["num_hidden_layers"] + stage
        self.prefix = f"layers.{layer}."
        halves = [
            self.round("embed_norm", self.rms_norm(embeds, self.w("enorm.weight"))),
            self.round("hidden_norm", self.rms_norm(bf(previous), self.w("hnorm.weight"))),
        ]
        both = np.hstack(halves[::-1] if fault == "mtp-concat-reversed" else halves)
        r = self.run_layer(layer, self.linear("input", both, "eh_proj"))
        head = "transformer.shared_head."
        x = self.round("final_norm", self.rms_norm(bf(r), self.w(head + "norm.weight")))
        matrix = self.w(head + "output.weight")
        if fault == "mtp-lm-head":
            matrix = self.weights["lm_head.weight"].astype(F32)
        self.round("logits", x[-1:] @ matrix.T)
        return r

    def tap(self, name, value):
        if self.stage is None:
            return super().tap(name, value)
        self.taps[f"mtp.{self.stage}.{name}"] = value
        return value

    def positions(self, name, count):
        return super().positions(name, count) + (self.stage is not None and self.shift(self.stage))


class Tower:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())["vision_config"]
        self.weights = {}
        for shard in folder.glob("*.safetensors"):
            tensors = tensor_files.load(shard).items()
            self.weights |= {name: x.astype(F32) for name, x in tensors if name.startswith("vi")}

    def run(self, pixels, fault=None, *, fp32_angles=False, rounds_twice=False):
        self.taps, self.fault, self.prefix = {"pixels": pixels}, fault, "vision."
        self.fp32_angles, self.rounds_twice = fp32_angles, rounds_twice
        patch = self.config["patch_size"]
        grid = pixels.shape[-1] // patch
        cut = bf(pixels).reshape(3, grid, patch, grid, patch)
        order = (1, 3, 2, 4, 0) if fault == "vision-patch-order" else (1, 3, 0, 2, 4)
        patches = cut.transpose(order).reshape(grid * grid, -1)
        x = self.tap("patch_embed", patches @ self.matrix("conv1.weight").T)
        x = self.tap("positioned", x + bf(self.position_table(grid)))
        x = self.norm("pre_norm", x, "ln_pre.")
        for block in range(self.config["layers"]):
            self.prefix = f"vision.{block}."
            x = self.run_block(x, f"transformer.resblocks.{block}.", grid)
        self.prefix = "vision."
        x = self.affine("down1", self.windows(x, grid), "vit_downsampler1.")
        x = self.affine("down2", self.windows(x, grid // 2), "vit_downsampler2.")
        self.tap("image_rows", x @ self.weights["vit_large_projector.weight"].T)
        return self.taps

    def w(self, name):
        return self.weights["vision_model." + name]

    def matrix(self, name):
        return self.w(name).reshape(len(self.w(name)), -1)

    def tap(self, name, value):
        self.taps[self.prefix + name] = value = bf(value)
        return value

    def position_table(self, grid):
        table = self.w("positional_embedding")
        side = math.isqrt(len(table))
        at = np.maximum((np.arange(grid) + 0.5) * side / grid - 0.5, 0)
        if self.fault == "vision-positions-aligned":
            at = np.linspace(0, side - 1, grid)
        if self.fault == "vision-positions-corner":
            at = np.arange(grid)
        blend = np.array([np.interp(at, np.arange(side), unit) for unit in np.eye(side)], F32).T
        rows = np.tensordot(blend, table.reshape(side, side, -1), 1)
        return (blend @ rows).reshape(grid * grid, -1)

    def norm(self, name, x, module):
        if self.fault != "vision-norm-rms":
            x = x - x.mean(-1, keepdims=True)
        weight = self.w(module + "weight") + (self.fault == "vision-norm-plus-one")
        unit = x / np.sqrt((x * x).mean(-1, keepdims=True) + F32(1e-5))
        return self.tap(name, unit * weight + self.w(module + "bias"))

    def affine(self, name, x, module):
        y = x @ self.matrix(module + "weight").T
        bias = 0 if self.fault == "vision-bias-missing" else self.w(module + "bias")
        return self.tap(name, (bf(y) if self.rounds_twice else y) + bias)

    def rope(self, name, heads, grid):
        quarter = heads.shape[-1] // 4
        rows, columns = np.divmod(np.arange(grid * grid, dtype=F32), F32(grid))
        axes = np.stack([rows, columns] if self.fault == "vision-axes-swapped" else [columns, rows])
        if self.fault == "vision-rope-stretched":
            axes = axes * F32(self.config["image_size"] / self.config["patch_size"] / grid)
        frequencies = F32(1e4) ** -(np.arange(quarter, dtype=F32) / F32(quarter))
        angles = (axes.T[..., None] * frequencies).reshape(len(heads), 1, -1)
        angles = angles if self.fp32_angles else bf(angles)
        c, s = bf(np.cos(angles)), bf(np.sin(angles))
        first, second = np.s_[..., ::2], np.s_[..., 1::2]
        if self.fault == "vision-rope-halves":
            first, second = np.s_[..., : 2 * quarter], np.s_[..., 2 * quarter :]
        a, b, turned = heads[first], heads[second], np.empty_like(heads)
        turned[first], turned[second] = bf(a * c) - bf(b * s), bf(b * c) + bf(a * s)
        return self.tap(name, turned)

    def attend(self, qkv, grid):
        q, k, v = qkv.reshape(len(qkv), 3, self.config["heads"], -1).swapaxes(0, 1)
        q, k = self.rope("q_rope", q, grid), self.rope("k_rope", k, grid)
        scores = q.swapaxes(0, 1) @ k.transpose(1, 2, 0) * F32(q.shape[-1] ** -0.5)
        if self.fault == "vision-causal":
            scores = np.where(np.tri(len(q), dtype=bool), scores, -np.inf)
        e = np.exp(scores - scores.max(-1, keepdims=True))
        heads = bf(e) @ v.swapaxes(0, 1) / e.sum(-1, keepdims=True)
        return self.tap("attn_heads", heads.swapaxes(0, 1)).reshape(len(q), -1)

    def activate(self, u):
        if self.fault == "vision-gelu":
            return u * (1 + np.vectorize(math.erf, [F32])(u / math.sqrt(2))) / 2
        return u * bf(sigmoid(bf(F32(1.702) * u)))

    def scale(self, name, x, gamma):
        return self.tap(name, x if self.fault == "vision-scale-missing" else x * self.w(gamma))

    def run_block(self, r, block, grid):
        x = self.affine("qkv", self.norm("attn_norm", r, block + "ln_1."), block + "attn.in_proj_")
        x = self.affine("attn_out", self.attend(x, grid), block + "attn.out_proj.")
        r = self.tap("attn_residual", r + self.scale("attn_scaled", x, block + "ls_1.gamma"))
        x = self.affine("mlp_up", self.norm("ffn_norm", r, block + "ln_2."), block + "mlp.c_fc.")
        x = self.affine("mlp_out", self.tap("mlp_act", self.activate(x)), block + "mlp.c_proj.")
        return self.tap("out", r + self.scale("mlp_scaled", x, block + "ls_2.gamma"))

    def windows(self, x, grid):
        edges = (0, 2) if self.fault == "vision-padding" else (1, 1)
        padded = np.pad(x.reshape(grid, grid, -1), (edges, edges, (0, 0)))
        corners = itertools.product(range(3), range(3))
        cells = [padded[y : y + grid : 2, x : x + grid : 2] for y, x in corners]
        stacked = np.stack(cells, 2 if self.fault == "vision-window-order" else 3)
        return stacked.reshape(grid * grid // 4, -1)


def outputs_of(taps):
    """The inputs, and what a port can dump without reaching into its layers."""
    kept = ("tokens", "pixels", "out", "logits", "image_rows")
    return {name: x for name, x in taps.items() if name.split(".")[-1] in kept}


def answer(options, job):
    (request,) = job.requests
    if job.experts == "nvfp4":
        raise Unsupported("no NVFP4 weights")
    trace = request.trace()
    if job.fields["kind"] == "vision":
        taps = Tower(job.model).run(request.image(), options.fault)
    else:
        images = request.image() if request.image_file else None
        port = StagePort(job.model)
        taps = port.run(request.tokens, options.fault, images=images)
    for name, values in (outputs_of(taps) if options.outputs else taps).items():
        if not name.endswith(("summaries", "region_scores", "region_ids")):
            trace.add(name, values)
    trace.save(request.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("job")
    parser.add_argument("--fault", choices=[*STAGE_FAULTS, *TOWER_FAULTS])
    parser.add_argument("--outputs", action="store_true")
    handler = functools.partial(answer, parser.parse_args())
    serve(dict.fromkeys(("model", "mtp", "images", "vision"), handler))
