"""Arrays of any safetensors type, including those that NumPy lacks."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# NumPy (with ml_dtypes) and PyTorch spell these alike.
_TYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_STORAGE = {stored: name for name, stored in _TYPES.items()} | {
    "BF16": "uint16",
    "F8_E4M3": "uint8",
    "F8_E5M2": "uint8",
}


@dataclass(frozen=True, eq=False)
class Values:
    """An array and its safetensors type. BF16 and FP8 are held as their bits, in unsigned integers.

    Make one yourself to pass raw bits: `Values("BF16", array_of_uint16)`.
    """

    type: str
    array: NDArray[Any]

    def __post_init__(self) -> None:
        if self.type not in _STORAGE:
            raise ValueError(f"the type is {self.type}, expected one of {', '.join(_STORAGE)}")
        if self.array.dtype != np.dtype(_STORAGE[self.type]):
            raise ValueError(
                f"{self.type} is held in {self.array.dtype}, expected {_STORAGE[self.type]}"
            )

    @property
    def is_float(self) -> bool:
        return self.type[0] in "FB"


def values_of(name: str, source: object) -> Values:
    """The same bits in host memory, which may be shared with `source`."""
    if isinstance(source, Values):
        return source
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if torch is not None and isinstance(source, torch.Tensor):
        stored = _type_of(name, str(source.dtype).removeprefix("torch."))
        tensor = source.detach().cpu()
        same_size = getattr(torch, f"int{8 * tensor.element_size()}")
        return Values(stored, tensor.view(same_size).numpy().view(_STORAGE[stored]))
    array = np.asarray(source)
    stored = _type_of(name, array.dtype.name)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    return Values(stored, array.view(_STORAGE[stored]))


def integers_of(name: str, source: object) -> NDArray[np.int64]:
    values = values_of(name, source)
    if values.is_float and values.array.size > 0:
        raise TypeError(f"{name} is {values.type}, expected integers")
    return values.array.astype(np.int64)


def _type_of(name: str, dtype: str) -> str:
    if dtype not in _TYPES:
        raise TypeError(f"{name} is {dtype}, expected one of {', '.join(_TYPES)}")
    return _TYPES[dtype]
