"""The shapes of a checkpoint's tensors, from its config.json."""

import json
import re
from pathlib import Path
from typing import Any

from .files import PathLike

_LAYER_TENSOR = re.compile(r"model\.layers\.(\d+)\.(.+)")
_INDEXER = "self_attn.sparse_indexer_"


class Geometry:
    def __init__(self, model: PathLike) -> None:
        """`model` is a checkpoint folder, or its config.json."""
        path = Path(model) / "config.json" if Path(model).is_dir() else Path(model)
        try:
            config = json.loads(path.read_bytes())
            self._config = config.get("text_config", config)
            self.layers = int(self._config["num_hidden_layers"])
            self._outer, self._inner = _outer_shapes(self._config), _layer_shapes(self._config)
        except KeyError as error:
            raise ValueError(f"{path}: {error} is missing, expected a Step-5 config") from None
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"{path}: {error}; expected a Step-5 config") from None

    def shape(self, name: str) -> tuple[int, ...] | None:
        match = _LAYER_TENSOR.fullmatch(name)
        return self._inner.get(match[2]) if match else self._outer.get(name)

    def rotation(self, name: str) -> tuple[int, int] | None:
        """The head's size and RoPE's span, if RoPE rotates what this tensor's rows produce."""
        match = _LAYER_TENSOR.fullmatch(name)
        if match and re.match(r"self_attn\.[qk]_", match[2]):
            head, factor = self._config["head_dim"], self._config["partial_rotary_factors"]
            return head, round(head * (factor[int(match[1])] if type(factor) is list else factor))
        if match and re.match(_INDEXER + "[qk]", match[2]):
            sparse = self._config["sparse_config"]
            return sparse["proxy_dim"], sparse["sparse_indexer_rope_dim"]
        return None


def _outer_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    table = (config["vocab_size"], config["hidden_size"])
    return {
        "model.embed_tokens.weight": table,
        "model.norm.weight": (config["hidden_size"],),
        "lm_head.weight": table,
    }


def _layer_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, head = config["hidden_size"], config["head_dim"]
    heads, groups = config["num_attention_heads"], config["num_attention_groups"]
    shapes: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (heads * head, hidden),
        "self_attn.k_proj.weight": (groups * head, hidden),
        "self_attn.v_proj.weight": (groups * head, hidden),
        "self_attn.g_proj.weight": (heads, hidden),
        "self_attn.o_proj.weight": (hidden, heads * head),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
    }

    def add_mlp(module: str, width: int, *stack: int) -> None:
        shapes[f"{module}.gate_proj.weight"] = (*stack, width, hidden)
        shapes[f"{module}.up_proj.weight"] = (*stack, width, hidden)
        shapes[f"{module}.down_proj.weight"] = (*stack, hidden, width)

    add_mlp("mlp", config["intermediate_size"])
    if experts := config.get("moe_num_experts"):
        add_mlp("moe", config["moe_intermediate_size"], experts)
        add_mlp("share_expert", config["share_expert_dim"])
        shapes |= {"moe.gate.weight": (experts, hidden), "moe.router_bias": (experts,)}
    if sparse := config.get("sparse_config"):
        proxy, index_heads = sparse["proxy_dim"], sparse["sparse_indexer_num_heads"]
        for name, rows in ("q", index_heads * proxy), ("k", proxy), ("z", proxy):
            shapes[f"{_INDEXER}{name}.weight"] = (rows, hidden)
        shapes[f"{_INDEXER}w.weight"] = (index_heads, hidden)
        for name in "q_norm.weight", "k_norm.weight", "k_norm.bias":
            shapes[_INDEXER + name] = (proxy,)
    return shapes
