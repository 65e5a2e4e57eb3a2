"""The Python package with PyTorch. Skipped where that is not installed."""

import pytest

from step5_port import Input, Output, Trace, record

torch = pytest.importorskip("torch")
load_file = pytest.importorskip("safetensors.torch").load_file


class Layer(torch.nn.Module):
    def forward(self, x):
        return x.add_(1), x * 2


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(10, 4)
        self.layers = torch.nn.ModuleList(Layer() for _ in range(11))

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x, _ = layer(x=x)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "int16"])
def test_a_tensor_keeps_its_type_and_bits(tmp_path, name):
    tensor = (torch.arange(12.0, requires_grad=True).reshape(4, 3) / 3).to(getattr(torch, name)).T
    trace = Trace(torch.tensor([1, 2, 3]))
    trace.add("embed", tensor)
    trace.save(tmp_path / "trace")
    found = load_file(tmp_path / "trace")["embed"]
    assert (found.dtype, found.float().tolist()) == (tensor.dtype, tensor.float().tolist())


def test_hooks_join_steps_copy_at_once_and_are_removed(tmp_path):
    model, trace = Model(), Trace()
    taps = {
        "tokens": Input("embed"),
        "embed": "embed",
        "layers.{n}.attn_norm": Input("layers.{n}"),
        "layers.{n}.out": Output("layers.{n}", 1, convert=torch.neg),
        "layers.{n}.never": Output("layers.{n}", only=lambda _: False),
    }
    with record(model, taps, trace):
        for ids in [5, 6, 7], [8], [9]:
            model(torch.tensor([ids]))
    model(torch.tensor([[1]]))
    trace.save(tmp_path / "trace")
    found, rows = load_file(tmp_path / "trace"), model.embed.weight[5:]
    assert found["tokens"].tolist() == [5, 6, 7, 8, 9]
    assert found["layers.10.out.positions"].tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(found["embed"], rows)
    assert torch.equal(found["layers.1.attn_norm"], rows + 1)
    assert torch.equal(found["layers.0.out"], (rows + 1) * -2)
    assert len(found) == 1 + 2 * 23


def test_a_name_that_matches_no_module_is_refused():
    model = Model()
    taps = {"embed": "embed", "layers.{n}.out": "blocks.{n}"}
    with pytest.raises(ValueError, match="has no such module"), record(model, taps, Trace()):
        pass
    model(torch.tensor([1]))  # a hook left behind would refuse rows without tokens
