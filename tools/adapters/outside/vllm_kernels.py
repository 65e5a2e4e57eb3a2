"""Runs the Triton kernels of vLLM's Step-5 model on op vectors. Written for vLLM 0.35.0."""

import importlib
from types import ModuleType, SimpleNamespace

import torch
import triton
from kernel_cases import Case, enter_packages, ints, run_kernels, stand_in
from triton.language.extra import libdevice

REGION = 8
REGIONS_IN_PAGE = 8
INDEX_DIM = 256
INDEX_HEADS = 8  # a group's heads are padded to this many


def ops(name: str, folder: str = "common") -> ModuleType:
    return importlib.import_module(f"vllm.models.step5.{folder}.ops.{name}")


def first_topk(
    scores: torch.Tensor, lengths: torch.Tensor, _step: int, ids: torch.Tensor, k: int, _width: int
) -> None:
    """In place of vLLM's compiled top-k, whose ties its Triton kernel then repairs."""
    is_candidate = torch.arange(scores.shape[1], device="cuda") < lengths[:, None]
    best = scores.where(is_candidate, -torch.inf).topk(k).indices
    ids.copy_(best.where(best < lengths[:, None], -1))


def multiprocessors() -> int:
    return int(torch.cuda.get_device_properties().multi_processor_count)


def index_query_norm(case: Case) -> torch.Tensor:
    """Launches the kernel itself, since its wrapper keeps only the E4M3 form of the result."""
    x, table = case["x"], case.rope_table()
    tokens, heads, _ = x.shape
    result, weight = torch.empty_like(x), case["weight"].bfloat16()
    key, head_weights = x.new_zeros(tokens, INDEX_DIM), x.new_zeros(tokens, heads)
    no_cache = dict.fromkeys(("Z", "Slots", "Mean", "Ring", "RingBase"))
    no_strides = dict.fromkeys(("CSA_ROWS", "Z_STRIDE", "SLOT_STRIDE", "MEAN_BLOCK"), 0)
    ops("indexer_norm_rope")._indexer_norm_rope[(tokens, heads + 1)](
        *(x, key, head_weights, weight, weight, weight, table, case["positions"]),
        *(result, key, head_weights.float()),
        **no_cache,
        **no_strides,
        UPDATE_CSA=False,
        RING_CAPACITY=REGION,
        MEAN_BLOCK_SIZE=REGION,
        Q_STRIDE=x.stride(0),
        K_STRIDE=INDEX_DIM,
        W_STRIDE=heads,
        HEADS=heads,
        PAD_HEADS=heads,
        GROUPS=1,
        TOKENS=tokens,
        ROTARY=table.shape[1],
        ROPE_STRIDE=table.shape[1],
        EPS=case.settings["eps"],
        WEIGHT_BIAS=1.0,
        NATIVE_ROPE=False,
        enable_fp_fusion=False,
    )
    return result


def norm_rope(case: Case) -> torch.Tensor:
    x = case["x"]
    tokens, heads, dim = x.shape
    if dim == INDEX_DIM:
        return index_query_norm(case)
    table, weight, eps = case.rope_table(), case["weight"], case.settings["eps"]
    qkv = torch.cat([x, x.new_zeros(tokens, 2, dim)], dim=1).flatten(1)
    cache, no_slots = x.new_zeros(1, 16, 1, dim), ints(*[-1] * tokens)
    # The same launch prepares the indexer, which gets zeros.
    idle = x.new_zeros(tokens, INDEX_DIM)
    results = ops("qkv_indexer_norm_rope", "nvidia").qkv_indexer_norm_rope(
        *(idle, idle, idle[:, :1], idle[0], idle[0], idle[0], table, case["positions"], eps, True),
        main_inputs=(
            *(qkv, weight, weight, table, no_slots, cache, cache),
            *(heads, 1, table.shape[1], eps, 1.0, None, None),
        ),
    )
    return results[3].view_as(x)


def layer_norm_rope(case: Case) -> torch.Tensor:
    x, weight, bias = case["x"], case["weight"].bfloat16(), case["bias"].bfloat16()
    _, keys, _ = ops("indexer_norm_rope").indexer_norm_rope(
        *(x, x, x[:, :1], weight, weight, bias),
        *(case.rope_table(), case["positions"], case.settings["eps"], True),
    )
    return keys[:, 0]


def summarize(case: Case) -> torch.Tensor:
    update, positions = ops("summary_update"), case["positions"].long()
    slots = positions - positions[0] // REGION * REGION
    complete = (int(slots[-1]) + 1) // REGION
    pages = slots.new_zeros((complete, REGIONS_IN_PAGE, INDEX_DIM), dtype=torch.uint8)
    state = (pages, case["keys"].new_zeros(REGION, 2 * INDEX_DIM), REGION)
    for rows in torch.arange(len(positions)).split(case["passes"].tolist()):
        keys, z, at, own_slots = case["keys"][rows], case["z"][rows], positions[rows], slots[rows]
        zeros = torch.zeros_like(at)  # each row's request, and that request's place in the ring
        if len(rows) == 1:
            update.update_decode(keys, z, own_slots, at, zeros, *state)
            continue
        groups = update.build_prefill_groups(own_slots, at, zeros, ints(0, len(rows)))
        ring_slots = (at % REGION).where(at // REGION == (at[-1] + 1) // REGION, -1)
        update.update_prefill(keys[:, None], z[:, None], groups, at, zeros, ring_slots, *state)
    return pages.flatten(0, 1)[:complete].view(torch.float8_e4m3fn)


def region_scores(case: Case) -> torch.Tensor:
    groups, positions = case.count("groups"), case["positions"]
    q, weights = (x.unflatten(1, (groups, -1)) for x in (case.bounded_queries(), case["weights"]))
    spare = INDEX_HEADS - q.shape[2]
    pages = case.summary_pages(REGIONS_IN_PAGE)
    scores, _ = ops("sparse_indexer_scores").decode_summary_scores(
        torch.nn.functional.pad(q, (0, 0, 0, spare)).to(torch.float8_e4m3fn),
        torch.nn.functional.pad(weights, (0, spare)),
        pages,
        ints(*range(len(pages))).repeat(len(q), 1),
        *(positions, positions + 1, len(case["summaries"])),
        num_sms=multiprocessors(),
        row_groups=groups,
    )
    return scores.unflatten(0, (-1, groups))


def select(case: Case, scores: torch.Tensor) -> torch.Tensor:
    groups, topk = scores.shape[1], case.count("topk")
    own = case["positions"].long().repeat_interleave(groups) // REGION
    ids = ops("sparse_indexer").select_regions(scores.flatten(0, 1), own, topk)
    padded = torch.nn.functional.pad(ids, (0, topk + 1 - ids.shape[1]), value=-1)
    return padded.unflatten(0, (-1, groups))


def sparse_attention(case: Case) -> torch.Tensor:
    kernels, q, regions = ops("sparse_decode_attention"), case["q"], case["regions"]
    tokens, groups, _ = regions.shape
    pool = torch.cat([case["keys"], case["values"]], dim=2).unflatten(0, (-1, case.count("page")))
    rows = q.unflatten(1, (groups, -1)).flatten(0, 1)
    result, positions = torch.empty_like(rows), case["positions"].repeat_interleave(groups)
    kernels.sparse_decode_attention(
        *(rows, pool.transpose(1, 2), regions.flatten(0, 1).sort().values),
        *(case["page_table"].repeat(tokens, 1), positions, positions >= 0, result),
        scale=q.shape[2] ** -0.5,
        splits=kernels.sparse_decode_splits(len(rows)),
    )
    return result.view_as(q)


def sliding_attention(case: Case) -> torch.Tensor:
    kernels, q, window = ops("swa_decode", "nvidia"), case["q"], case.count("window")
    keys, values = (case[x].unflatten(0, (-1, case.count("page"))) for x in ("keys", "values"))
    result, open_gates = torch.empty_like(q), q.new_full(q.shape[:2], 100)
    kernels.swa_decode_gated(
        *(q, keys, values, case["page_table"].repeat(len(q), 1)),
        *(case["positions"] + 1, open_gates, result),
        scale=q.shape[2] ** -0.5,
        window=window,
        query_len=1,
        splits=kernels.swa_decode_splits(len(q) * keys.shape[2], multiprocessors(), window),
    )
    return result


def head_gate(case: Case) -> torch.Tensor:
    gate = ops("attention_gate", "nvidia").headwise_sigmoid_gate
    return gate(case["heads"].flatten(1), case["gates"]).view_as(case["heads"])


def norm_concat(case: Case) -> torch.Tensor:
    inputs = (case[name] for name in ("embeds", "hidden", "embed_weight", "hidden_weight"))
    return ops("mtp_norm", "nvidia").norm_concat(*inputs, case.settings["eps"], True, True)


def enter_engine() -> None:
    model = "vllm.models.step5"
    enter_packages("vllm", "vllm.models", model, f"{model}.common", f"{model}.nvidia")
    platform = SimpleNamespace(
        is_arch_support_pdl=lambda: torch.cuda.get_device_capability() >= (9, 0),
        is_device_capability_family=lambda _family: False,
    )
    stand_in("vllm.platforms", current_platform=platform)
    stand_in("vllm.triton_utils", triton=triton, tl=triton.language, tldevice=libdevice)
    stand_in(
        "vllm.model_executor.layers.indexer_topk",
        get_indexer_topk=lambda _backend: first_topk,
        is_deep_select_supported=None,
    )


def main() -> None:
    enter_engine()
    run_kernels(
        {
            "norm-rope": norm_rope,
            "layer-norm-rope": layer_norm_rope,
            "summarize": summarize,
            "region-scores": region_scores,
            "select-regions": lambda case: select(case, case["scores"]),
            "score-and-select": lambda case: select(case, region_scores(case)),
            "sparse-attention": sparse_attention,
            "sliding-attention": sliding_attention,
            "head-gate": head_gate,
            "mtp-norm-concat": norm_concat,
        }
    )


if __name__ == "__main__":
    main()
