"""step5_trace.h, compiled as C99 and as C++, and called through ctypes."""

import ctypes
import resource
import signal
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import tensor_files
from support import ROOT

FUNCTIONS = ["open", "tokens", "tap", "tap_lists", "tensor", "commit", "discard"]
TYPES = {"float32": 1, "bfloat16": 3, "float8_e4m3fn": 4, "int32": 7, "uint8": 13}
ONES = np.ones((2, 3), np.float32)


@pytest.fixture(scope="module", params=["gcc -xc -std=c99", "g++ -xc++ -std=c++11"])
def library(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("header") / "header.so"
    source = '#include "step5_trace.h"\ntypedef void (*any)(void);\n'
    source += "".join(f"any exported_{name} = (any)step5_{name};\n" for name in FUNCTIONS)
    flags = "-O2 -Wall -Wextra -Wconversion -Wshadow -pedantic -Werror -shared -fPIC -"
    command = [*request.param.split(), *flags.split(), "-I", ROOT / "tools/adapters/c", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(path)


class Writer:
    def __init__(self, library, path):
        self.library, self.state = library, ctypes.create_string_buffer(1024)
        self.call("open", str(path))

    def call(self, name, *args):
        def passed(value):
            if isinstance(value, np.ndarray):
                return value.tobytes()
            return value.encode() if isinstance(value, str) else ctypes.c_int64(value)

        address = ctypes.c_void_p.in_dll(self.library, f"exported_{name}").value
        return ctypes.CFUNCTYPE(ctypes.c_int)(address)(self.state, *map(passed, args))

    def tap(self, name, rows, first=0):
        *layer, tap = name.split(".")
        function = "tap_lists" if rows.ndim == 3 else "tap"
        layer = int(layer[1]) if layer else -1
        self.call(function, layer, tap, TYPES[rows.dtype.name], rows, first, *rows.shape)

    def tensor(self, name, array):
        shape = np.array(array.shape, np.int64)
        self.call("tensor", name, TYPES[array.dtype.name], array, shape, array.ndim)

    def error(self):
        assert self.call("commit") == -1
        return self.state.value.decode()


def test_prefill_and_decode_steps_join_into_an_exact_trace(library, step5, own_taps, tmp_path):
    writer = Writer(library, tmp_path / "port.safetensors")
    tokens, logits = own_taps.pop("tokens"), own_taps.pop("logits")
    taps = {name: rows for name, rows in own_taps.items() if not name.endswith("positions")}
    for first, end in (0, 5), (5, 40), (40, 41), (41, 42), (42, 43), (43, 44):
        writer.call("tokens", tokens[first:end], end - first)
        for name, rows in taps.items():
            if name.endswith("summaries"):
                writer.tap(name, rows[first // 8 : end // 8], first // 8)
            elif name.endswith("region_scores"):
                writer.tap(name, rows[first:end, :, : (end - 1) // 8], first)
            else:
                writer.tap(name, rows[first:end].reshape(end - first, -1), first)
    writer.tap("logits", logits, 43)
    assert writer.call("commit") == 0
    report = step5.check(tmp_path / "port.safetensors", "--require", "exact")
    assert (len(report["taps"]), report["warnings"]) == (len(taps) + 1, [])
    assert [path.name for path in tmp_path.iterdir()] == ["port.safetensors"]


def test_short_lists_are_padded_and_whole_tensors_keep_their_shape(library, tmp_path):
    writer = Writer(library, tmp_path / "out")
    writer.tensor("odd", np.arange(3, dtype=np.uint8))
    writer.tensor("stack", np.arange(24, dtype=np.float32).reshape(2, 3, 4))
    writer.tap("layers.3.region_ids", np.array([[[4], [5]]], np.int32), 9)
    writer.tap("layers.3.region_ids", np.array([[[0, 1], [2, 3]]], np.int32), 7)
    assert writer.call("commit") == 0
    found = safetensors.numpy.load_file(tmp_path / "out")
    assert found["layers.3.region_ids"].tolist() == [[[4, -1], [5, -1]], [[0, 1], [2, 3]]]
    assert found["layers.3.region_ids.positions"].tolist() == [9, 7]
    assert (found["odd"].tolist(), found["stack"][1, 2, 3]) == ([0, 1, 2], 23)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: w.tap("embed", ONES[:, :2], 2), "embed: expected the same type and width"),
        (lambda w: w.tap("embed", ONES.astype(tensor_files.BF16), 2), "expected the same type"),
        (lambda w: w.tensor("embed", ONES), "embed: was added twice"),
        (lambda w: w.tensor('a"b', ONES), "expected a name of"),
        (lambda w: w.tensor("x" * 200, ONES), "expected a name of"),
        (lambda w: w.tap("logits", ONES, -1), "logits: expected a position of 0 or more"),
        (lambda w: w.call("tap", 0, "out", 1, ONES, 0, 1 << 40, 1 << 40), "fits in memory"),
        (lambda w: w.call("tap", 0, "out", 1, 0, 0, 1, 1), "layers.0.out: expected data"),
    ],
)
def test_a_mistake_is_named_and_keeps_the_earlier_file(library, tmp_path, mistake, message):
    path = tmp_path / "out"
    path.write_text("earlier")
    writer = Writer(library, path)
    writer.tap("embed", ONES)
    mistake(writer)
    error = writer.error()
    assert error.startswith(f"{path}: ")
    assert message in error
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


def test_a_failed_or_discarded_write_leaves_nothing(library, tmp_path):
    assert "No such file" in Writer(library, tmp_path / "missing" / "out").error()
    writer = Writer(library, tmp_path / "out")
    writer.tap("embed", ONES)
    writer.call("discard")
    assert "not open" in writer.error()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    for limit in 1000, (1 << 20) + 8:  # too small for the spool; for the file alone
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
        try:
            writer = Writer(library, tmp_path / "out")
            writer.tensor("large", np.zeros(1 << 20, np.uint8))
            error = writer.error()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "File too large" in error
    assert list(tmp_path.iterdir()) == []
