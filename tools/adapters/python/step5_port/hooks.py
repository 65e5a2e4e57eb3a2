"""Taps from PyTorch's forward hooks, mapped by module name."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from .names import layer_pattern


class Sink(Protocol):
    """A Trace or a PaddedBatch."""

    def add(self, tap: str, values: object, /) -> None: ...


class Model(Protocol):
    """A torch.nn.Module."""

    def named_modules(self) -> Iterable[tuple[str, Any]]: ...


@dataclass(frozen=True)
class _Source:
    module: str
    """Its name, in which {n} stands for the layer."""
    item: int | str = 0
    """Which element of a tuple, key of a mapping, or argument."""
    convert: Callable[[Any], object] | None = None
    """Applied to the tensor, for instance to put its rows first."""
    only: Callable[[Any], bool] | None = None
    """Leaves out the modules for which it is false."""


class Output(_Source):
    """What a module returns."""


class Input(_Source):
    """What a module is called with. Keyword arguments count after the positional ones."""


@contextmanager
def record(model: Model, taps: Mapping[str, str | Input | Output], sink: Sink) -> Iterator[None]:
    """While it is open, each forward pass of `model` adds its taps to `sink`.

    A plain name means `Output(name)`. The entry `"tokens": Input(<the embedding>)` feeds a Trace,
    so that the steps of any generation loop are joined without a change to that loop.
    """
    modules = dict(model.named_modules())
    with ExitStack() as hooks:
        for tap, entry in taps.items():
            source = Output(entry) if isinstance(entry, str) else entry
            for layer, module in _matches(tap, source, modules):
                hooks.callback(_attach(module, source, tap.format(n=layer), sink).remove)
        yield


def _matches(tap: str, source: _Source, modules: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if ("{n}" in tap) != ("{n}" in source.module):
        raise ValueError(f"{tap} is mapped to {source.module}, expected {{n}} in both or neither")
    pattern = layer_pattern(source.module)
    found = [
        (match.groupdict().get("n", ""), module)
        for name, module in modules.items()
        if (match := pattern.fullmatch(name))
    ]
    if not found:
        raise ValueError(f"{tap} is mapped to {source.module}, but the model has no such module")
    return [(layer, module) for layer, module in found if not source.only or source.only(module)]


def _attach(module: Any, source: _Source, tap: str, sink: Sink) -> Any:
    def take(tensor: object) -> None:
        sink.add(tap, source.convert(tensor) if source.convert else tensor)

    def before(_: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        item = source.item
        take(kwargs[item] if isinstance(item, str) else (*args, *kwargs.values())[item])

    def after(_: object, __: object, output: Any) -> None:
        take(output if hasattr(output, "dtype") else output[source.item])

    if isinstance(source, Input):
        return module.register_forward_pre_hook(before, with_kwargs=True)
    return module.register_forward_hook(after)
