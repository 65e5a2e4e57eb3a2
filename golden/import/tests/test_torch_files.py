"""Files of torch.save. The sample was written by PyTorch 2, from the values of `X`."""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensor_files

SAMPLE = Path(__file__).with_name("saved-by-torch.pt")
X = (np.arange(5 * 512) % 251).reshape(5, 512)
RULES = [
    {"to": "layers.0.out", "tensor": "model.layers.0.0"},
    {"to": "layers.1.out", "tensor": "model.layers.1"},
    {"to": "layers.2.out", "tensor": "model.layers.2"},
]


@pytest.fixture
def command(tmp_path):
    (tmp_path / "map.json").write_text(
        json.dumps({"file": "*.pt", "tokens": {"tensor": "ids"}, "taps": RULES})
    )
    return "--map", tmp_path / "map.json", "--model", "synth:mini", "--out", tmp_path / "t.st"


def rewritten(path, change):
    with zipfile.ZipFile(SAMPLE) as source, zipfile.ZipFile(path, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, change(name, source.read(name)))
    return path


def with_pickle(path, data):
    return rewritten(path, lambda name, old: data if name.endswith("data.pkl") else old)


def test_views_parameters_and_nested_values_are_read(step5, command):
    step5("import", SAMPLE, *command)
    trace = tensor_files.load(command[-1])
    assert trace["tokens"].tolist() == [5, 6, 7, 8]
    for layer, values in enumerate([X[1:, ::2], X[:4, :256], X[:4, :256] % 16]):
        assert np.array_equal(trace[f"layers.{layer}.out"].astype(np.float32), values)


def test_nothing_in_the_file_is_run(step5, command, tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    for protocol in 2, 4:
        path = with_pickle(tmp_path / "dump.pt", pickle.dumps({"ids": Toucher()}, protocol))
        assert "ids" in step5.refusal("import", path, *command)
    assert not (tmp_path / "touched").exists()


def test_a_spoilt_file_is_refused(step5, command, tmp_path):
    path = tmp_path / "dump.pt"
    itself, doubling = [], [0]
    itself.append(itself)
    for _ in range(50):
        doubling = [doubling, doubling]
    for data, complaint in [
        (pickle.dumps(itself, 2), "nests its values too deeply"),
        (pickle.dumps(doubling, 2), "repeats them too often"),
        (pickle.dumps({"a": 1}, 2)[:-3], "is cut short"),
        (b"\x80\x02R.", "takes a value that is not there"),
        (b"\x80\x02\xff.", "the opcode 0xff"),
    ]:
        assert complaint in step5.refusal("import", with_pickle(path, data), *command)
    rewritten(path, lambda name, old: old[:-8] if "/data/" in name else old)
    assert "within its storage" in step5.refusal("import", path, *command)
    path.write_bytes(SAMPLE.read_bytes()[:-100])
    assert "no whole zip archive" in step5.refusal("import", path, *command)
    path.write_bytes(SAMPLE.read_bytes().replace(np.int64([5, 6]).tobytes(), bytes(16)))
    assert "is damaged" in step5.refusal("import", path, *command)
