"""Each `wrong` fault of the catalogue, seeded a second time by the NumPy port's own code."""

import re

import numpy as np
import pytest
import tensor_files
from numpy_faults import CATALOGUED, OF_NVFP4, SeededPort
from numpy_parts import STAGE_FAULTS, TOWER_FAULTS
from support import ROOT
from varied_port import layer_outputs

TOKENS = np.random.default_rng(5).integers(0, 512, 110)
ROWS = re.findall(r"^\| `(\S+)` \| wrong \| (.+?) \|", (ROOT / "docs/faults.md").read_text(), re.M)
FIRST_SEEN_AT = {fault: tap.strip("`") for fault, tap in ROWS}


@pytest.fixture(scope="module")
def model(step5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalogue") / "fp8"
    step5("synth", "mini", "--set", "vocab_size=512", "--out", folder)
    return folder


@pytest.fixture(scope="module")
def port(model):
    return SeededPort(model)


def test_the_numpy_port_has_every_wrong_fault_of_the_manual():
    assert set(FIRST_SEEN_AT) == {*CATALOGUED, *OF_NVFP4, *STAGE_FAULTS, *TOWER_FAULTS}


@pytest.mark.parametrize("fault", CATALOGUED)
def test_with_all_taps_it_is_named_at_its_tap(step5, model, port, save, fault):
    report = step5.check(save(port.run(TOKENS, fault)), "--fail-fast", model=model, status=1)
    assert (report["verdict"], report["first"]["cause"]) == ("wrong", fault)
    assert report["first"]["tap"].replace("region_ids", "regions").endswith(FIRST_SEEN_AT[fault])


def test_misread_nvfp4_is_named_with_all_taps_and_from_layer_outputs(step5, model, save, tmp_path):
    converted = tmp_path / "nvfp4"
    step5("convert", "--model", model, "--out", converted)
    # The converter gives gate and up one scale, as a fused kernel needs. Others do not.
    for shard in converted.glob("*.safetensors"):
        tensors = tensor_files.load(shard)
        ups = [name for name in tensors if name.endswith("up_proj.weight_scale_2")]
        tensor_files.save(tensors | {name: tensors[name] * np.float32(0.8) for name in ups}, shard)
    port = SeededPort(converted)
    step5.check(save(port.run(TOKENS)), "--layers", 3, model=converted)
    for fault in OF_NVFP4:
        taps = port.run(TOKENS, fault)
        for kept, tap in (taps, FIRST_SEEN_AT[fault]), (layer_outputs(taps, np.float32), "out"):
            first = step5.check(save(kept), "--fail-fast", model=converted, status=1)["first"]
            assert (first["tap"], first["cause"]) == (f"layers.3.{tap}", fault)


def test_a_named_fault_is_measured_too(step5, model, port, save):
    trace = save(layer_outputs(port.run(TOKENS, "rope-half-span"), np.float32))
    done = step5("check", "--model", model, trace, "--fail-fast", status=1)
    assert "the RoPE span is 96, expected 64" in done.stdout


def test_raised_scales_are_named_with_the_inputs_raised_too(step5, model, save):
    class Raised(SeededPort):
        def expert_inputs(self, x):
            scales = (np.abs(x.reshape(*x.shape[:-1], -1, 128)).max(-1) / 448).repeat(128, -1)
            return super().expert_inputs(x) * np.exp2(np.ceil(np.log2(scales))) / scales

    trace = save(layer_outputs(Raised(model).run(TOKENS[:48], "fp8-scale-rounded-up"), np.float32))
    first = step5.check(trace, "--fail-fast", model=model, status=1)["first"]
    assert (first["cause"], first["measured"]) == ("fp8-scale-rounded-up", [])


@pytest.mark.parametrize("fault", ["attn-scale-ssmax", "rope-one-theta", "swiglu-no-clamp"])
def test_a_fault_that_is_also_a_parameters_value_keeps_its_name(step5, save, tmp_path, fault):
    """With these weights, a fitted value does better than the fault in a few rows by chance."""
    model = tmp_path / "model"
    step5("synth", "mini", "--seed", 9001, "--set", "vocab_size=512", "--out", model)
    trace = save(layer_outputs(SeededPort(model).run(TOKENS, fault), np.float32))
    assert step5.check(trace, "--fail-fast", model=model, status=1)["first"]["cause"] == fault
