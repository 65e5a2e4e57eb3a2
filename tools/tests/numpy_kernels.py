"""Every op in NumPy, written from docs/vectors.md alone: what `check-op` meets in the field."""

import json

import numpy as np
import safetensors
from numpy_port import F32, rounding_to
from tensor_files import BF16, E4M3, TYPES

bf = rounding_to(BF16)


def fp8(x):
    return x.clip(-448, 448).astype(E4M3).astype(F32)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


class Partial:
    """A tensor of which only some rows are given."""

    def __init__(self, values, rows):
        self.values, self.rows = values, rows

    def __getitem__(self, wanted):
        places = np.searchsorted(self.rows, wanted)
        assert (self.rows[places] == wanted).all()
        rows = self.values[places]
        return rows if rows.dtype == np.uint8 else rows.astype(F32)


def read_tensor(folder, name, entry):
    data = (folder / entry["file"]).read_bytes()
    if entry["file"].endswith(".safetensors"):
        data = bytes(dict(safetensors.deserialize(data))[name]["data"])
    return np.frombuffer(data, (TYPES | {"I64": np.int64})[entry["dtype"]]).reshape(entry["shape"])


def arguments(folder, case):
    tensors = {n: read_tensor(folder / case["id"], n, e) for n, e in case["inputs"].items()}
    given = dict(case["settings"])
    for name, values in tensors.items():
        if "extent" in case["inputs"][name]:
            given[name] = Partial(values, tensors[name + ".rows"])
        elif not name.endswith(".rows"):
            given[name] = values.astype(F32) if values.dtype in (BF16, E4M3) else values
    return given


def cases_in(folder):
    return json.loads((folder / "manifest.json").read_text())["cases"]


def run(folder, case):
    return globals()[case["op"].replace("-", "_")](**arguments(folder, case))


def embed(tokens, table):
    return table[tokens]


def rms_norm(x, weight, eps):
    return bf(x / np.sqrt((x * x).mean(-1, keepdims=True) + F32(eps)) * (weight + 1))


def final_norm(x, weight, eps):
    return rms_norm(bf(x), weight, eps)


def rope(heads, positions, rope_span, rope_theta):
    c, s = np.split(rope_table(positions, rope_span, rope_theta), 2, 1)
    a, b = np.split(heads[..., :rope_span], 2, -1)
    return bf(np.concatenate([a * c - b * s, a * s + b * c, heads[..., rope_span:]], -1))


def rope_table(positions, rope_span, rope_theta):
    frequencies = F32(rope_theta) ** -(np.arange(0, rope_span, 2, dtype=F32) / F32(rope_span))
    angles = positions.astype(F32)[:, None] * frequencies
    return bf(np.stack([np.cos(angles), np.sin(angles)], 1))


def norm_rope(x, weight, eps, **rotation):
    return rope(rms_norm(x, weight, eps), **rotation)


def layer_norm_rope(x, weight, bias, eps, **rotation):
    unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + F32(eps))
    return rope(bf(unit * weight + bias)[:, None], **rotation)[:, 0]


def router_logits(x, weight):
    return x @ weight.T


def linear(x, weight):
    return bf(x @ weight.T)


def scaled_linear(x, weight, scale):
    return linear(x, weight) * F32(scale)


def summarize(keys, z, positions, passes, region):
    assert passes.sum() == len(positions)
    ends = np.flatnonzero(positions % region == region - 1)
    tokens = ends[:, None] - np.arange(region)
    e = np.exp(z[tokens] - z[tokens].max(1, keepdims=True))
    return fp8(bf((e * keys[tokens]).sum(1) / e.sum(1)))


def region_scores(q, weights, summaries, groups, **_):
    matches = np.maximum(fp8(q) @ summaries.T, 0) * weights[..., None]
    return matches.reshape(len(q), groups, -1, len(summaries)).sum(2)


def select_regions(scores, positions, region, topk):
    ids = np.full((*scores.shape[:2], topk), -1, np.int32)
    for row, group in np.ndindex(scores.shape[:2]):
        best = np.argsort(-scores[row, group, : positions[row] // region], kind="stable")[:topk]
        ids[row, group, : len(best)] = best
    return ids


def score_and_select(positions, region, topk, **inputs):
    return select_regions(region_scores(**inputs), positions, region, topk)


def attend(seen_by, q, keys, values, positions, page_table, page):
    groups, dim = keys.values.shape[1:]
    out = np.empty_like(q).reshape(len(q), groups, -1, dim)
    for row, group in np.ndindex(len(q), groups):
        seen = seen_by(row, group)
        seen = seen[(seen >= 0) & (seen <= positions[row])]
        slots = page_table[seen // page].astype(np.int64) * page + seen % page
        scores = q[row].reshape(groups, -1, dim)[group] @ keys[slots][:, group].T * F32(dim**-0.5)
        e = np.exp(scores - scores.max(-1, keepdims=True))
        out[row, group] = bf(e) @ values[slots][:, group] / e.sum(-1, keepdims=True)
    return bf(out).reshape(q.shape)


def sliding_attention(window, **inputs):
    return attend(lambda row, _: inputs["positions"][row] - np.arange(window), **inputs)


def sparse_attention(regions, region, **inputs):
    tokens = regions[..., None] * region + np.arange(region)
    return attend(lambda row, group: tokens[row, group].ravel(), **inputs)


def head_gate(heads, gates):
    with np.errstate(over="ignore"):
        return bf(heads * bf(1 / (1 + np.exp(-gates)))[..., None])


def add(a, b):
    return a + b


def swiglu(gate, up, limit):
    return bf(np.minimum(gate * sigmoid(gate), limit) * up.clip(-limit, limit))


def top_experts(logits, bias, slots):
    return np.argsort(sigmoid(logits) + bias)[:, -slots:].astype(np.int32)


def router_weights(logits, ids, scale, **_):
    p = sigmoid(np.take_along_axis(logits, ids, 1))
    return F32(scale) * p / p.sum(1, keepdims=True)


def quantized(x):
    blocks = np.split(x, range(128, x.shape[-1], 128), -1)
    scales = [np.maximum(np.abs(b).max(-1, keepdims=True), F32(1e-10)) / F32(448) for b in blocks]
    return np.concatenate([fp8(b / s) * s for b, s in zip(blocks, scales, strict=True)], -1)


def expert_linear(x, ids, weight, scales=None):
    x = np.broadcast_to(x.reshape(len(x), -1, x.shape[-1]), (*ids.shape, x.shape[-1]))
    y = np.empty((*ids.shape, weight.values.shape[1]), F32)
    for expert in np.unique(ids):
        matrix, inputs = weight[expert], x[ids == expert]
        if scales is not None:
            grid = scales[expert].repeat(128, 0).repeat(128, 1)
            matrix, inputs = matrix * grid[: len(matrix), : x.shape[-1]], quantized(inputs)
        y[ids == expert] = inputs @ matrix.T
    return bf(y)


def nvfp4_linear(x, weight, weight_scale, weight_scale_2):
    sizes = F32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = np.concatenate([sizes, -sizes])[np.stack([weight & 15, weight >> 4], -1)]
    matrix = codes.reshape(len(weight), -1) * weight_scale.repeat(16, 1)
    return bf(x @ matrix.T * weight_scale_2)


def nvfp4_expert_linear(x, ids, weight, weight_scale, weight_scale_2):
    x = np.broadcast_to(x.reshape(len(x), -1, x.shape[-1]), (*ids.shape, x.shape[-1]))
    y = np.empty((*ids.shape, weight.values.shape[1]), F32)
    for e in np.unique(ids):
        y[ids == e] = nvfp4_linear(x[ids == e], weight[e], weight_scale[e], weight_scale_2[e])
    return y


def routed_sum(outputs, weights):
    return bf((outputs * weights[..., None]).sum(1))


def mtp_norm_concat(embeds, hidden, embed_weight, hidden_weight, eps):
    return np.hstack([rms_norm(embeds, embed_weight, eps), final_norm(hidden, hidden_weight, eps)])


def vision_positions(x, positions, table, grid, table_grid):
    grid, side = int(grid), int(table_grid)
    at = np.maximum((np.arange(grid) + 0.5) * side / grid - 0.5, 0)
    blend = np.array([np.interp(at, np.arange(side), unit) for unit in np.eye(side)], F32).T
    lines = np.tensordot(blend[positions // grid], table.reshape(side, side, -1), 1)
    return bf(x + bf((blend[positions % grid, :, None] * lines).sum(1)))


def vision_layer_norm(x, weight, bias, eps):
    centred = x - x.mean(-1, keepdims=True)
    return bf(centred / np.sqrt(x.var(-1, keepdims=True) + F32(eps)) * weight + bias)


def vision_linear(x, weight, bias):
    return bf(linear(x, weight) + bias)


def vision_rope(x, positions, grid, rope_theta):
    quarter = x.shape[-1] // 4
    frequencies = F32(rope_theta) ** -(np.arange(quarter, dtype=F32) / F32(quarter))
    axes = np.stack(np.divmod(positions, grid)[::-1], 1).astype(F32)
    angles = (axes[..., None] * frequencies).reshape(len(x), 1, -1)
    c, s, a, b = bf(np.cos(angles)), bf(np.sin(angles)), x[..., ::2], x[..., 1::2]
    return bf(np.stack([bf(a * c) - bf(b * s), bf(b * c) + bf(a * s)], -1)).reshape(x.shape)


def vision_attention(q, keys, values, **_):
    scores = q.swapaxes(0, 1) @ keys.transpose(1, 2, 0) * F32(q.shape[-1] ** -0.5)
    e = np.exp(scores - scores.max(-1, keepdims=True))
    return bf(bf(e) @ values.swapaxes(0, 1) / e.sum(-1, keepdims=True)).swapaxes(0, 1)


def vision_scale(x, gamma):
    return bf(x * gamma)


def vision_gelu(x):
    with np.errstate(over="ignore"):
        return bf(x * bf(1 / (1 + np.exp(-bf(F32(1.702) * x)))))


def vision_downsample(x, weight, bias, grid):
    padded = np.pad(x.reshape(int(grid), int(grid), -1), ((1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1))[::2, ::2]
    return bf(windows.reshape(len(x) // 4, -1) @ weight.T + bias)
