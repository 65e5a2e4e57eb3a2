"""A key that changes the function is honoured or refused, and one that restates it is accepted."""

import json

import pytest
from support import ROOT

PLAIN = {"rope_type": "default"}
BY_TYPE = {
    "sliding_attention": PLAIN | {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
    "full_attention": {"rope_type": "llama3", "factor": 1.0, "rope_theta": 1e7},
}


def edited(tmp_path, changes):
    config = json.loads((ROOT / "fixtures/configs/mini.json").read_text())
    config["text_config"] |= {"vocab_size": 64} | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    return "record", "--model", f"synth:{tmp_path}/config.json", "--random-tokens", 3


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"zero_centered": False}, "zero_centered"),
        ({"use_rope_layers": [True] * 5 + [False] * 3}, "use_rope_layers[5]"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "rope_parameters.factor"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.rope_type"),
        ({"rope_parameters": {"full_attention": {"type": "longrope"}}}, "full_attention.type"),
        ({"rope_parameters": BY_TYPE | {"full_attention": {"rope_theta": 5e6}}}, "rope_theta"),
        ({"rope_scaling": {"factor": 1.0, "attention_factor": 1.2}}, "attention_factor"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"num_key_value_heads": 8}, "num_key_value_heads"),
    ],
)
def test_another_function_is_refused(step5, tmp_path, changes, named):
    assert named in step5.refusal(*edited(tmp_path, changes), "--digest", tmp_path / "digest")


@pytest.mark.parametrize(
    "changes",
    [
        {"zero_centered": True, "use_rope_layers": [], "final_logit_softcapping": None},
        {"use_rope_layers": [True] * 8, "rope_parameters": PLAIN},
        {"rope_parameters": BY_TYPE, "rope_scaling": None},
        {"max_position_embeddings": None},  # max_seq_len stands for it
    ],
)
def test_the_same_function_gives_the_same_hash(step5, tmp_path, changes):
    output = "--digest", tmp_path / "digest"
    expected = step5(*edited(tmp_path, {}), *output).stdout
    assert step5(*edited(tmp_path, changes), *output).stdout == expected
