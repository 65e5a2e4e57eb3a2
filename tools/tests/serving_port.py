"""A serving engine in NumPy, with a shared pool of cache cells, and bugs from public reports."""

import argparse
import functools
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy_faults import Fault, SeededPort
from numpy_port import F32
from tensor_files import BF16

sys.path.append(str(Path(__file__).parents[1] / "adapters/python"))
from step5_port import Unsupported, serve

COMMAND = (sys.executable, "-B", __file__)
# Each with the area that must catch it.
BUGS = {
    "indexer-cache-not-restored": "prefix",
    "no-roll-back-in-a-full-window": "drafts",
    "window-evicted-by-chunk-end": "chunks",
    "window-cut-from-shared-pool": "crowd",
    "nan-from-padding": "crowd",
    "empty-segment-merged": "crowd",
    "row-index-in-bf16": "crowd",
    "f16-matmul-accumulator": "harsh",
    "f16-attention-accumulator": "harsh",
    "gate-scale-for-up": "harsh",
    "partial-block-dropped": "harsh",
}
CAPTURED_BATCH_SIZES = (1, 2, 4, 8, 16)


@dataclass
class Running:
    """A request. `cells` gives the pool's row for each of its positions."""

    cells: list = field(default_factory=list)
    window_cells: list = field(default_factory=list)
    index_cells: list = field(default_factory=list)


class ServingPort(SeededPort):
    def __init__(self, folder, bug):
        super().__init__(folder)
        self.bug = bug
        self.fault = Fault("nvfp4-gate-scale-for-up") if bug == "gate-scale-for-up" else None
        self.w = functools.partial(self.remembered, {}, self.w)

    def remembered(self, known, read, name):
        if self.prefix + name not in known:
            known[self.prefix + name] = read(name)
        return known[self.prefix + name]

    def serve(self, job):
        requests = job.requests
        traces = [request.trace() for request in requests]
        self.cache, self.used, running = {}, 1, {}  # cell 0 stays empty
        layers = min(self.config["num_hidden_layers"], 1 + max(map(last_layer, requests)))
        for feeds in job.steps():
            for feed in feeds:
                if feed.sequence not in running:
                    running[feed.sequence] = self.admit(requests[feed.sequence].prefix, running)
                traces[feed.sequence].feed(feed.tokens, len(feed.rejected))
            self.run_pass(feeds, running, layers)
            for feed, rows, request in self.parts:
                self.record(feed, rows, requests[feed.sequence], traces[feed.sequence])
                self.roll_back(request, len(feed.rejected))
        for request, trace in zip(requests, traces, strict=True):
            trace.save(request.out)

    def admit(self, prefix, running):
        if prefix is None:
            return Running()
        hit = Running(*(running[prefix.of].cells[: prefix.tokens] for _ in range(3)))
        forgets = self.bug == "indexer-cache-not-restored"
        return replace(hit, index_cells=[0] * prefix.tokens) if forgets else hit

    def roll_back(self, request, count):
        is_full = len(request.cells) > self.config["sliding_window"]
        is_stuck = is_full and self.bug == "no-roll-back-in-a-full-window"
        for cells in request.cells, request.index_cells, [] if is_stuck else request.window_cells:
            del cells[max(len(cells) - count, 0) :]

    def run_pass(self, feeds, running, layers):
        self.parts, ids, at = [], [], []
        for feed in feeds:
            request, new = running[feed.sequence], feed.tokens + feed.rejected
            self.parts.append((feed, slice(len(ids), len(ids) + len(new)), request))
            for cells in request.cells, request.window_cells, request.index_cells:
                cells += range(self.used + len(ids), self.used + len(ids) + len(new))
            ids += new
            at += range(feed.position, feed.position + len(new))
        self.at, self.used, self.own = np.array(at), self.used + len(ids), {}
        self.begin(ids)
        r = self.tap("embed", self.weights["model.embed_tokens.weight"][ids].astype(F32))
        for layer in range(layers):
            r = self.run_layer(layer, r)
        self.prefix = ""
        self.round("final_norm", self.rms_norm(self.bf(r), self.w("norm.weight")))

    def record(self, feed, rows, request, trace):
        for name, value in self.taps.items():
            if name != "tokens" and name.endswith(self.tapped):
                trace.add(name, value[rows])
        for name, value in self.own.get(feed.sequence, {}).items():
            if name.endswith(self.tapped) and value.size:
                trace.add(name, value)
        last = len(request.tokens) - 1
        if feed.position + len(feed.tokens) > last and "logits" in request.taps:
            x = self.taps["final_norm"][rows][len(feed.tokens) - 1]
            trace.add("logits", self.bf(self.output_matrix @ x), positions=[last])

    @functools.cached_property
    def output_matrix(self):
        return self.weights["lm_head.weight"].astype(F32)

    def positions(self, name, count):
        return self.at.astype(F32)

    def store(self, name, rows):
        pool = self.cache.get(self.prefix + name, np.zeros_like(rows[:1]))
        self.cache[self.prefix + name] = pool = np.concatenate([pool, rows])
        return pool

    def attention(self, r):
        x, q, k, v, g = self.attention_inputs(r)
        keys, values = self.store("k", k), self.store("v", v)
        index = self.index_rows(x) if self.is_full() else None

        heads, groups = np.empty_like(q), self.groups_of_heads(q.shape[1], k.shape[1])
        is_any_cached = any(feed.position > 0 for feed, _, _ in self.parts)
        for feed, rows, request in self.parts:
            cells, seen = (
                self.selected(feed, rows, request, index) if index else self.window(rows, request)
            )
            seen = np.broadcast_to(seen, (k.shape[1], *seen.shape[-2:]))[groups]
            ks, vs = (each[cells][:, groups].swapaxes(0, 1) for each in (keys, values))
            merges_nothing = (
                self.bug == "empty-segment-merged" and is_any_cached and not feed.position
            )
            heads[rows] = self.softmax_sum(q[rows].swapaxes(0, 1), ks, vs, seen, merges_nothing)
        is_padded = len(r) == len(self.parts) and len(r) not in CAPTURED_BATCH_SIZES
        if self.bug == "nan-from-padding" and is_padded:
            heads[-1] = np.nan  # a padding row sees no key, and shares this row's tile
        return self.attention_output(heads, g)

    def softmax_sum(self, q, k, v, seen, merges_nothing):
        scores = np.where(seen, self.scores(q, k), F32(-1e30))
        top = scores.max(-1, keepdims=True)
        e = np.exp(scores - top)
        sums, total = self.bf(e) @ v, e.sum(-1, keepdims=True)
        if self.bug == "f16-attention-accumulator":
            sums = np.where(np.abs(sums) > 65504, F32(np.inf), sums)
        if merges_nothing:
            total = total + np.exp(-top)  # its log-sum is 0, and should be minus infinity
        return (sums / total).swapaxes(0, 1)

    def window(self, rows, request):
        size, new = self.config["sliding_window"], rows.stop - rows.start
        cells = np.array(request.window_cells[-(new + size - 1) :])
        seen = (
            age := np.arange(len(cells) - new, len(cells))[:, None] - np.arange(len(cells))
        ) >= 0
        seen &= age < size
        if self.bug == "window-evicted-by-chunk-end":
            seen[:, :-new] &= age[-1, :-new] < size
        if self.bug == "window-cut-from-shared-pool":
            seen &= cells[-new:, None] - cells < size
        return cells, seen

    def index_rows(self, x):
        def weight(name):
            return self.bf(self.w("self_attn.sparse_indexer_" + name))

        dim = self.config["sparse_config"]["proxy_dim"]
        q = self.linear("index_q_proj", x, "self_attn.sparse_indexer_q").reshape(len(x), -1, dim)
        k = self.linear("index_k_proj", x, "self_attn.sparse_indexer_k")[:, None]
        z = self.linear("index_z", x, "self_attn.sparse_indexer_z")
        scale = F32((q.shape[1] // self.config["num_attention_groups"]) ** -0.5)
        shares = self.tap("index_weights", self.bf(x @ weight("w.weight").T) * scale)
        q = self.rope("index_q", self.rms_norm(q, weight("q_norm.weight")), 32)
        k = self.layer_norm(k, weight("k_norm.weight"), weight("k_norm.bias"))
        k = self.rope("index_k", k, 32)[:, 0]
        return q, shares, self.store("index_k", k), self.store("index_z", z)

    def selected(self, feed, rows, request, index):
        q, shares, keys, zs = index
        at, groups = self.at[rows], self.config["num_attention_groups"]
        whole = request.index_cells[: len(request.cells) // 8 * 8]
        k, z = (each[whole].reshape(-1, 8, each.shape[1]) for each in (keys, zs))
        summaries = self.fp8(self.bf(self.pool(k, z)))
        matches = np.maximum(self.fp8(q[rows]) @ summaries.T, 0) * shares[rows][..., None]
        scores = matches.reshape(len(at), groups, q.shape[1] // groups, -1).sum(2)
        ids = np.full((len(at), groups, self.config["sparse_config"]["topk"]), -1)
        regions = np.arange(len(request.cells)) // 8
        seen = np.zeros((groups, len(at), len(regions)), bool)
        for row, group in np.ndindex(ids.shape[:2]):
            best = self.best_regions(scores[row, group, : at[row] // 8], ids.shape[2])
            ids[row, group, : len(best)] = best
            seen[group, row, : at[row] + 1] = np.isin(regions[: at[row] + 1], [*best, at[row] // 8])
        found = {"summaries": summaries[at[0] // 8 :], "region_scores": scores, "region_ids": ids}
        self.own.setdefault(feed.sequence, {}).update(
            {self.prefix + n: v for n, v in found.items()}
        )
        return request.cells, seen

    def product(self, name, x, matrix):
        if self.bug == "partial-block-dropped":
            x, matrix = (each[..., : x.shape[-1] // 64 * 64] for each in (x, matrix))
        y = x @ matrix.T
        if self.bug == "f16-matmul-accumulator":
            return np.where(np.abs(y) > 65504, F32(np.inf), y)
        return y

    def expert_inputs(self, x):
        padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % 128)])
        return super().expert_inputs(padded)[..., : x.shape[-1]]

    def experts(self, name, x, ids, projection):
        if self.bug == "row-index-in-bf16" and projection != "down":
            x = x[np.arange(len(x)).astype(BF16).astype(int).clip(max=len(x) - 1)]
        weight = f"moe.{projection}_proj.weight"
        stack, is_fp8 = self.w(weight), f"model.{self.prefix}{weight}_scale_inv" in self.weights
        x = np.broadcast_to(self.expert_inputs(x) if is_fp8 else x, (*ids.shape, x.shape[-1]))
        y = np.empty((*ids.shape, stack.shape[1]), F32)
        for expert in np.unique(ids):
            matrix = stack[expert]
            if is_fp8:
                scales = self.w(weight + "_scale_inv")[expert].repeat(128, 0).repeat(128, 1)
                matrix = matrix * scales[: len(matrix), : matrix.shape[1]]
            y[ids == expert] = self.product(name, x[ids == expert], matrix)
        return self.round(name, y)


def last_layer(request):
    return sys.maxsize if request.last_layer is None else request.last_layer


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("job")
    parser.add_argument("--bug", choices=BUGS)
    parser.add_argument("--taps", type=lambda text: tuple(text.split(",")), default=("",))
    parser.add_argument("--max-tokens", type=int, default=2000)
    parser.add_argument("--disown", help="say that this was not honoured")
    options = parser.parse_args()
    load = functools.lru_cache(1)(lambda folder: ServingPort(folder, options.bug))

    def run(job):
        if max(len(request.tokens) for request in job.requests) > options.max_tokens:
            raise Unsupported(f"at most {options.max_tokens} tokens")
        port = load(job.model)
        port.tapped = options.taps
        with np.errstate(all="ignore"):
            port.serve(job)
        if options.disown:
            job.not_honoured.append(options.disown)

    serve({"schedule": run}, argv=[options.job])


if __name__ == "__main__":
    main()
