"""`synth --set`, custom configs, and their names as models."""

import json
import shutil

import numpy as np
import pytest
from numpy_port import Port

SMALL = ["vocab_size=512", "moe_num_experts=8", "moe_intermediate_size=128"]


def set_options(settings):
    return [word for setting in settings for word in ("--set", setting)]


@pytest.fixture
def config_with(step5, tmp_path):
    def write(*settings):
        step5("synth", "mini", *set_options([*SMALL, *settings]), "--out", tmp_path / "m")
        return json.loads((tmp_path / "m/config.json").read_text())

    return write


def test_a_customised_model_records_and_checks_as_exact(step5, tmp_path, save):
    settings = [*SMALL, "head_dim=128", "num_attention_groups=4", "topk=2", "num_hidden_layers=5"]
    folder, trace = tmp_path / "a:b", tmp_path / "t.safetensors"
    said = step5("synth", "mini", *set_options(settings), "--seed", 3, "--out", folder).stdout
    assert "partial_rotary_factors" in said
    name = said.splitlines()[-1].split()[1]
    assert name == ":".join(["synth:mini:3", *settings])

    step5("record", "--model", folder, "--random-tokens", 40, "--prefill", 30, "--out", trace)
    for model in (folder, name, f"synth:{folder}/config.json:3"):
        assert step5.check(trace, "--require", "exact", model=model)["verdict"] == "exact"
    step5.check(trace, "--layers", 0, model=f"synth:{folder}/config.json", status=1)

    foreign = save(Port(folder).run(np.arange(40)))
    assert step5.check(foreign, model=name)["verdict"] == "conformant"

    config = shutil.copy(folder / "config.json", tmp_path / "MINE.JSON")
    step5("synth", config, "--seed", 3, "--out", tmp_path / "copy")
    for file in folder.iterdir():
        assert file.read_bytes() == (tmp_path / "copy" / file.name).read_bytes()


def test_a_customised_model_converts_and_synth_leaves_the_result_alone(step5, tmp_path):
    name = ":".join(["synth:mini:3", *SMALL, "num_hidden_layers=5"])
    step5("convert", "--model", name, "--out", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["text_config"]["num_hidden_layers"] == 5
    assert "another checkpoint's files" in step5.refusal("synth", "mini", "--out", tmp_path)


def test_keys_that_restate_a_setting_follow_it(config_with):
    text = config_with("head_dim=64", "text_config.num_experts_per_tok=2", "num_provider_groups=1")[
        "text_config"
    ]
    assert text["attention_other_setting"]["true_head_dim"] == text["head_dim_full_attention"] == 64
    assert (text["moe_top_k"], text["num_attention_groups"]) == (2, 1)
    assert [64 * factor for factor in text["partial_rotary_factors"][2:4]] == [64, 20]


def test_more_layers_repeat_the_fixtures(config_with):
    config = config_with("swiglu_limits[11]=5", "num_hidden_layers=12", "rope_theta=5e4")
    text = config["text_config"]
    assert text["layer_types"] == 3 * (3 * ["sliding_attention"] + ["full_attention"])
    assert (text["moe_layer_list"], text["moe_layers_enum"]) == ([3, 4, 5, 6, 11], "3,4,5,6,11")
    assert (text["swiglu_limits"], text["rope_theta"]) == (11 * [7] + [5], 12 * [5e4])
    assert "model.layers.11.moe.gate" in config["quantization_config"]["modules_to_not_convert"]


@pytest.mark.parametrize(
    "moe", ["moe_layer_list=[0,1]", "moe_layer_list=0,1", "moe_layers_enum=0,1"]
)
def test_lists_can_be_set_and_rope_follows_the_layer_type(config_with, moe):
    types = "layer_types=full_attention,sliding_attention"
    config = config_with(moe, types, "num_hidden_layers=2", "quantization_config=null")
    text = config["text_config"]
    assert (text["moe_layer_list"], text["moe_layers_enum"]) == ([0, 1], "0,1")
    assert (text["rope_theta"], text["partial_rotary_factors"]) == ([1e7, 1e4], [1 / 3, 1])
    assert "quantization_config" not in config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["head_dims=64"], 'has no key "head_dims"; the nearest is head_dim'),
        (["sparse_config.top_k=8"], "the nearest is sparse_config.topk"),
        (["head_dim"], "expected KEY=VALUE"),
        (["hidden_size=big"], "expected a JSON number"),
        (["hidden_size=0"], "hidden_size is 0"),
        (["hidden_size=null"], "hidden_size is missing"),
        (["num_hidden_layers=0"], "num_hidden_layers is 0"),
        (["rope_theta=[1e4,1e4]"], "one for each of the 8 layers"),
        (["rope_theta[8]=1e4"], "has no entry 8"),
        (["moe_layer_list=[8]"], "an integer from 0 to 7"),
        (["num_attention_groups=3"], "a divisor of num_attention_heads"),
        (["topk=2", "topk=3"], "set twice"),
        (["moe_top_k=2", "num_experts_per_tok=3"], "expected one value for both"),
        (["sparse_config=null", "topk=3"], "inside a key that is replaced"),
    ],
)
def test_a_bad_setting_is_refused_by_name(step5, tmp_path, settings, message):
    assert message in step5.refusal(
        "synth", "mini", *set_options(settings), "--out", tmp_path / "m"
    )
    assert not (tmp_path / "m").exists()
