"""`certify` and `bisect` on the prediction stages, image rows and the vision tower."""

import json

import pytest
from numpy_parts import COMMAND


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


def certify(step5, checkpoints, folder, areas, *options, status=0):
    words = ("--areas", areas, "--checkpoints", checkpoints, "--out", folder, "--json", "-")
    certificate = json.loads(
        step5("certify", *words, "--", *COMMAND, *options, status=status).stdout
    )
    return {area["name"]: area for area in certificate["areas"]}


def test_the_numpy_port_is_certified(step5, checkpoints, tmp_path):
    areas = certify(step5, checkpoints, tmp_path, "mtp,images,vision")
    assert {areas[name]["status"] for name in ("mtp", "images", "vision")} == {"certified"}


def test_a_wrong_tower_fails_its_area(step5, checkpoints, tmp_path):
    options = ("--outputs", "--fault", "vision-rope-stretched")
    overview, crop = certify(step5, checkpoints, tmp_path, "vision", *options, status=1)["vision"][
        "cases"
    ]
    assert overview["status"] == "passed"
    assert "vision-rope-stretched" in crop["detail"]


def test_bisect_finds_a_stages_op_and_leaves_a_reproducer(step5, tmp_path):
    model = "synth:mini-mtp:1:vocab_size=512:num_hidden_layers=2"
    words = ("--model", model, "--mtp", "--random-tokens", 20, "--out", tmp_path, "--json", "-")
    port = (step5.program, "serve", "--fault", "mtp-state-normed")
    result = json.loads(step5("bisect", *words, "--", *port, status=1).stdout)
    assert (result["outcome"], result["first"]["tap"]) == ("op", "mtp.1.hidden_norm")
    assert result["first"]["cause"] == "mtp-state-normed"
    assert (len(result["prompt"]["tokens"]), result["prompt"]["shortest"]) == (3, True)
    assert "mtp.1.hidden_norm" in step5(*result["reproducer"]["command"][1:], status=1).stdout
