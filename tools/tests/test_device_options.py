"""The cuda back end's memory options, as far as they can be tried without a GPU."""

import os

import pytest

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
RECORD = ("record", "--model", "synth:mini", "--random-tokens", 1, "--digest", os.devnull)
GENERATE = ("generate", "--model", "synth:mini", "--prompt", "a")


@pytest.mark.parametrize("size", ["23", "0GiB", "-1GiB", "GiB", "23TiB", "nanGiB", "1e30GiB"])
def test_a_budget_that_is_no_size_is_refused(step5, size):
    message = step5.refusal(*RECORD, "--backend", "cuda", f"--vram={size}", env=NO_GPU)
    assert f'--vram is "{size}", expected a size' in message


@pytest.mark.parametrize("size", ["23GiB", "1.5G", "512MiB", "24GB"])
def test_a_sound_budget_gets_as_far_as_the_device(step5, size):
    message = step5.refusal(*RECORD, "--backend", "cuda", "--vram", size, status=3, env=NO_GPU)
    assert "the cuda back end cannot run" in message


def test_an_unknown_transfer_is_refused(step5):
    message = step5.refusal(*RECORD, "--backend", "cuda", "--transfer", "mapped", env=NO_GPU)
    assert "expected pinned or staged" in message


@pytest.mark.parametrize("command", [RECORD, GENERATE])
@pytest.mark.parametrize(
    "option",
    ["--vram=1GiB", "--expert-slots=3", "--host-cache", "--transfer=staged", "--memory-report"],
)
def test_they_are_not_ignored_on_another_back_end(step5, command, option):
    assert "need --backend cuda" in step5.refusal(*command, option)
