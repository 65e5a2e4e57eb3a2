"""Stock llama.cpp through step5-llama. slow_llama_cpp.py certifies it in every setting."""

import json
import shutil
import subprocess
from pathlib import Path

import llama_server
import numpy as np
import pytest
from support import Step5

ADAPTER = Path(Step5.program).with_name("step5-llama")
pytestmark = pytest.mark.skipif(not ADAPTER.exists(), reason="llama.cpp is not installed")
TOKENS = np.random.default_rng(2).integers(0, 512, 40).tolist()


class Llama:
    """A small model with every kind of layer, and its GGUF in Q4_K_M."""

    def __init__(self, step5, folder):
        self.step5, self.folder, self.model = step5, folder, folder / "model"
        settings = "--set", "vocab_size=512", "--set", "num_hidden_layers=4"
        step5("synth", "mini-256", *settings, "--out", self.model)
        own = folder / "own.safetensors"
        step5("record", "--model", self.model, "--random-tokens", 9, "--out", own)
        self.taps = [tap["tap"] for tap in step5.check(own, model=self.model)["taps"]]
        self.run(folder / "clean")

    def run(self, keep, cache="q8_0"):
        job = {
            "format": "step5-job", "version": 1, "id": "1", "kind": "model",
            "model": str(self.model), "experts": "bf16", "tokens": TOKENS, "prefill": 34,
            "taps": self.taps, "rows": None, "whole": [], "last_layer": None,
            "out": str(self.folder / "trace.safetensors"), "reply": str(self.folder / "reply.json"),
        }  # fmt: skip
        (self.folder / "job.json").write_text(json.dumps(job))
        options = "--weights", "Q4_K_M", "--cache", cache, "--keep", keep
        command = [ADAPTER, *options, self.folder / "job.json"]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
        return job["out"], "--weights", json.loads(Path(job["reply"]).read_text())["weights"]

    def check(self, ran, *options, profile="llama.cpp", status=0):
        return self.step5.check(
            *ran, "--profile", profile, *options, model=self.model, status=status
        )


@pytest.fixture(scope="module")
def llama(step5, tmp_path_factory):
    return Llama(step5, tmp_path_factory.mktemp("llama"))


def test_one_command_certifies_it(step5, tmp_path):
    options = "--profile", "llama.cpp", "--areas", "bf16", "--out", tmp_path
    done = step5("certify", *options, "--", ADAPTER, "--weights", "Q4_K_M", "--cache", "q8_0")
    assert "PASS: conformant in 1 of" in done.stdout


def test_it_refuses_the_parts_that_it_lacks(step5, tmp_path):
    options = "--profile", "llama.cpp", "--areas", "mtp,images,vision", "--out", tmp_path
    done = step5("certify", *options, "--", ADAPTER, status=1)
    for kind in "mtp", "images", "vision":
        assert f"unsupported: no {kind} jobs" in done.stdout


@pytest.mark.parametrize(
    ("mistake", "cause", "measured"),
    [
        ("window-plus-one", "window-off-by-one", {"window": 25}),
        ("window-minus-one", None, {"window": 23}),
        ("rope-over-96", "rope-half-span", {"RoPE span": 96}),
        ("theta", None, {"RoPE theta": 5e6}),
        ("routed-scale", None, {"routed scale": 2.5}),
        ("no-clamp", "swiglu-no-clamp", {}),
        ("norm-without-one", "weight-one-missing", {}),
        ("zeroed-bias", "weight-zeroed", {}),
        ("gate-and-up-exchanged", "weight-exchanged", {}),
    ],
)
def test_a_mistake_in_the_gguf_is_named_or_measured(llama, tmp_path, mistake, cause, measured):
    keep = shutil.copytree(llama.folder / "clean", tmp_path / "spoilt")
    llama_server.plant(mistake, next(keep.iterdir()))
    first = llama.check(llama.run(keep), "--fail-fast", status=1)["first"]
    assert (first["verdict"], first["cause"]) == ("wrong", cause)
    assert {each["name"]: each["found"] for each in first["measured"]} == measured


def test_a_4_bit_cache_is_approximate_until_it_is_declared(llama, tmp_path):
    ran, draft = llama.run(llama.folder / "clean", "q4_0"), tmp_path / "draft.json"
    assert llama.check(ran, "--draft-profile", draft, status=1)["verdict"] == "approximate"
    assert '"q4_0"' in draft.read_text()
    assert llama.check(ran, profile=draft)["verdict"] == "conformant"


def test_its_profile_can_be_drafted_from_nothing(step5, llama, tmp_path):
    ran, draft = llama.run(llama.folder / "clean"), tmp_path / "draft.json"
    step5.check(*ran, "--draft-profile", draft, model=llama.model, status=1)
    assert llama.check(ran, profile=draft)["verdict"] == "conformant"
    assert "Q4_K" in draft.read_text()


@pytest.mark.parametrize("weights", ["Q2_K", "Q3_K_M", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0"])
def test_its_own_quantiser_is_honest(step5, llama, tmp_path, weights):
    path = tmp_path / "model.gguf"
    subprocess.run([ADAPTER, "--weights", weights, "--gguf", path, llama.model], check=True)
    assert step5("check-weights", "--model", llama.model, path).stdout.startswith("PASS")
