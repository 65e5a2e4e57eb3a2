"""Wrong values that no list could name are measured, from every tap and from layer outputs."""

import numpy as np
import pytest
from numpy_faults import QK
from numpy_port import F32, Port, rope_frequencies
from varied_port import layer_outputs

TOKENS = np.random.default_rng(11).integers(0, 512, 64)


class OffPort(Port):
    """Has other values in one layer."""

    def __init__(self, folder):
        super().__init__(folder)
        self.values = {}

    def value(self, name, usual):
        return self.values.get(name, usual) if self.prefix == "layers.1." else usual

    def norm(self, x, scale, eps=1e-5):
        return super().norm(x, scale, self.value("eps", eps))

    def frequencies(self, name, span):
        if name not in QK or self.prefix != "layers.1.":
            return super().frequencies(name, span)
        return rope_frequencies(self.value("RoPE theta", 1e4), self.value("RoPE span", span))

    def in_window(self, age):
        return super().in_window(age + 24 - self.value("window", 24))

    def softmax_scale(self):
        return super().softmax_scale() * F32(self.value("softmax scale", 1))

    def swiglu(self, name, gate, up, limit=7):
        return super().swiglu(name, gate, up, self.value("SwiGLU limit", limit))


@pytest.fixture(scope="module")
def model(step5, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parameters") / "model"
    settings = "--set", "vocab_size=512", "--set", "num_hidden_layers=2"
    step5("synth", "mini", *settings, "--out", folder)
    return folder


@pytest.mark.parametrize("outputs_only", [False, True], ids=["all taps", "layer outputs"])
@pytest.mark.parametrize(
    ("name", "expected", "value", "text"),
    [
        ("softmax scale", 1, 1.1, "times what it should be"),
        ("softmax scale", 1, 0.95, "times what it should be"),
        ("window", 24, 19, "the window is 19, expected 24"),
        ("RoPE span", 192, 96, "the RoPE span is 96, expected 192"),
        ("RoPE theta", 1e4, 5e4, "expected 1e+04"),
        ("SwiGLU limit", 7, 5.5, "the SwiGLU limit is 5.5"),
        ("SwiGLU limit", 7, 10, "the SwiGLU limit is 10"),
        ("SwiGLU limit", 7, 12, "the SwiGLU limit is 12"),
        ("eps", 1e-5, 0.3, "the eps is 0.3"),
    ],
)
def test_it_is_wrong_and_measured(step5, model, save, name, expected, value, text, outputs_only):
    port = OffPort(model)
    port.values = {name: value}
    taps = port.run(TOKENS)
    trace = save(layer_outputs(taps, F32) if outputs_only else taps)
    options = trace, "--layers", 1, "--require", "approximate"
    first = step5.check(*options, model=model, status=1)["first"]
    assert (first["verdict"], first["cause"]) == ("wrong", None)
    (measured,) = first["measured"]
    assert (measured["name"], measured["expected"]) == (name, pytest.approx(expected))
    assert measured["found"] == pytest.approx(value, rel=0.02)
    assert text in step5("check", "--model", model, *options, status=1).stdout


def test_soft_capping_is_wrong_by_its_direction(step5, model, save):
    class Capped(Port):
        def scores(self, q, k):
            return 8 * np.tanh(super().scores(q, k) / 8)

    options = save(Capped(model).run(TOKENS)), "--layers", 0, "--require", "approximate"
    first = step5.check(*options, model=model, status=1)["first"]
    assert (first["tap"], first["cause"], first["measured"]) == ("layers.0.attn_heads", None, [])
    assert any("another softmax scale" in note for note in first["pattern"])
