"""Runs the kernels of SGLang's Step-5 model on op vectors. Written for SGLang 1.0.1.

SGLang gives each KV group a GPU of its own, so its kernels take one group at a time.
"""

import importlib
from types import ModuleType

import torch
from kernel_cases import Case, enter_packages, ints, run_kernels, stand_in

REGION = 8
REGIONS_IN_PAGE = 8
INDEX_DIM = 256
INDEX_HEADS = 4  # in one group


def ops(name: str = "step5_dsa_indexer") -> ModuleType:
    return importlib.import_module(f"sglang.kernels.ops.attention.{name}")


def index_norms(
    case: Case, q: torch.Tensor, keys: torch.Tensor, bias: torch.Tensor
) -> list[torch.Tensor]:
    weight = case["weight"].bfloat16()
    return list(
        ops().step5_dsa_indexer_norm_rope(
            q,
            keys,
            q_weight=weight,
            k_weight=weight,
            k_bias=bias.bfloat16(),
            cache=case.rope_table(),
            positions=case["positions"],
            eps=case.settings["eps"],
        )
    )


def norm_rope(case: Case) -> torch.Tensor:
    x, weight = case["x"], case["weight"]
    _, heads, dim = x.shape
    if dim == INDEX_DIM:
        groups = x.split(INDEX_HEADS, dim=1)
        return torch.cat([index_norms(case, q, q[:, :1], weight)[0] for q in groups], dim=1)
    q, _, _ = ops("fused_qk_rmsnorm_rope_gate").fused_qk_gemma_rmsnorm_rope_gate(
        *(x.flatten(1), x[:, 0], weight, weight, case.rope_table(), case["positions"]),
        *(case.settings["eps"], heads, 1, dim, case.count("rope_span")),
        has_gate=False,
    )
    return q.view_as(x)


def layer_norm_rope(case: Case) -> torch.Tensor:
    keys = case["x"][:, None]
    return index_norms(case, keys.repeat(1, INDEX_HEADS, 1), keys, case["bias"])[1][:, 0]


def summarize(case: Case) -> torch.Tensor:
    keys, positions = case["keys"], case["positions"].tolist()
    first = positions[0] // REGION
    complete = (positions[-1] + 1) // REGION - first
    summaries = keys.new_zeros((complete, INDEX_DIM), dtype=torch.uint8)
    ring = {
        "index_key_ring": keys.new_zeros(1, REGION, INDEX_DIM),
        "compression_logits_ring": keys.new_zeros(1, REGION, INDEX_DIM),
        "ring_positions": ints(*[-1] * REGION),
    }
    for rows in torch.arange(len(keys)).split(case["passes"].tolist()):
        start = positions[rows[0]]
        closed = range(start // REGION - first, (start + len(rows)) // REGION - first)
        flags = ("active", "admitted", "count_valid", "enabled", "success")
        ops().step5_dsa_append_ring(
            slots=ints(0),
            bases=ints(start),
            sources=ints(0),
            lengths=ints(len(rows)),
            physical_blocks=ints(*closed)[:, None],
            index_key=keys[rows],
            compression_logits=case["z"][rows],
            compressed_index_keys=summaries,
            **{flag: ints(1).bool() for flag in flags},
            **ring,
        )
    return summaries.view(torch.float8_e4m3fn)


def region_scores(case: Case) -> torch.Tensor:
    q, weights, regions = case.bounded_queries(), case["weights"], len(case["summaries"])
    scores = weights.new_empty(case.count("groups"), len(q), regions)
    for group, heads in enumerate(torch.arange(q.shape[1]).split(INDEX_HEADS)):
        ops()._indexer_logits(
            q[:, heads].contiguous(),
            weights[:, heads].contiguous(),
            compressed_index_keys=case.summary_pages(REGIONS_IN_PAGE)[:, :, None],
            # Request 0 stands for padding.
            req_to_token=torch.arange(regions * REGION, device="cuda").repeat(2, 1),
            row_to_req=ints(*[1] * len(q)),
            positions=case["positions"],
            out=scores[group],
            region_size=REGION,
        )
    return scores.transpose(0, 1)


def select(case: Case, scores: torch.Tensor) -> torch.Tensor:
    _, groups, regions = scores.shape
    topk, positions = case.count("topk"), case["positions"].repeat_interleave(groups)
    spare = ops().deepselect_score_width(regions) - regions
    rows = torch.nn.functional.pad(scores.flatten(0, 1), (0, spare))
    best, ids = (positions.new_empty(len(rows), width) for width in (topk, topk + 1))
    ops().topk(rows, topk, end=positions // REGION, output_idx=best, idx_oob_fill_value=-1)
    ops()._launch_block_pack(
        indices=best,
        positions=positions,
        row_to_req=torch.ones_like(positions),
        block_indices=ids,
        counts=torch.empty_like(positions),
        selected_k=topk,
        topk=topk,
        region_size=REGION,
    )
    return ids.unflatten(0, (-1, groups))


def sparse_attention(case: Case) -> torch.Tensor:
    q, keys, values, regions = case["q"], case["keys"], case["values"], case["regions"]
    page, starts = case.count("page"), regions.clamp(min=0).long() * REGION
    slots = case["page_table"][starts // page].long() * page + starts % page
    packed = (slots // REGION << 32) | starts
    result, groups = torch.empty_like(q), regions.shape[1]
    for group in range(groups):
        ops("step5_dsa_sparse_attention").step5_dsa_sparse_attention(
            *(q.chunk(groups, dim=1)[group], keys[:, group, None], values[:, group, None]),
            packed=packed[:, group],
            counts=(regions[:, group] >= 0).sum(dim=1).int(),
            lengths=case["positions"] + 1,
            out=result.chunk(groups, dim=1)[group],
            scale=q.shape[2] ** -0.5,
            region_size=REGION,
        )
    return result


def enter_engine() -> None:
    kernels = ("sglang.kernels", "sglang.kernels.ops", "sglang.kernels.ops.attention")
    enter_packages("sglang", *kernels)
    stand_in("sglang.srt.utils.device", is_cuda=torch.cuda.is_available)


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
        }
    )


if __name__ == "__main__":
    main()
