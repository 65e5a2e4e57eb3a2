"""Name maps: which of the checkpoint's tensors each GGUF tensor holds, and in what form."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import PathLike
from .names import layer_pattern

FORMAT, VERSION = "step5-gguf-map", 1


@dataclass(frozen=True)
class Rule:
    to: tuple[str, ...]
    """Several names for a tensor that is fused along its rows, and none for one to leave out."""
    plus_one: bool = False
    """It is stored with 1 added."""
    interleaved: bool = False
    """Rows j and j + span/2 of each head are stored at 2j and 2j + 1."""


class NameMap:
    """llama.cpp's names for the Step family, and the rules of `path`, which take precedence."""

    def __init__(self, path: PathLike | None = None) -> None:
        rules = [*(_read(Path(path)) if path else ()), *_read(Path(__file__).with_suffix(".json"))]
        self._rules = [(layer_pattern(name), rule) for name, rule in rules]

    def find(self, name: str) -> tuple[Rule, int | None] | None:
        """The tensor's rule and layer."""
        for pattern, rule in self._rules:
            if match := pattern.fullmatch(name):
                return rule, int(match["n"]) if match.groups() else None
        return None


def _read(path: Path) -> list[tuple[str, Rule]]:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: {error}; expected JSON") from None
    match document:
        case {"format": name, "version": version, "tensors": dict(tensors)} if (
            name == FORMAT and version == VERSION
        ):
            return [(key, _rule(f"{path}: {key}", key, entry)) for key, entry in tensors.items()]
    raise ValueError(f'{path}: expected "format": "{FORMAT}", "version": {VERSION} and "tensors"')


def _rule(origin: str, name: str, entry: object) -> Rule:
    fields: dict[str, Any]
    fields = dict(entry) if isinstance(entry, dict) else {"to": [] if entry is None else entry}
    to = fields.pop("to", None)
    to = [to] if isinstance(to, str) else to
    if not isinstance(to, list) or not all(isinstance(each, str) for each in to):
        raise ValueError(
            f'{origin}: expected a name, a list of names, null, or an object with "to"'
        )
    if any("{n}" in each for each in to) and "{n}" not in name:
        raise ValueError(f"{origin}: expected {{n}} in this name, since its target has it")
    for key, value in fields.items():
        if key not in ("plus_one", "interleaved") or not isinstance(value, bool):
            raise ValueError(
                f"{origin}: has {key}, expected plus_one or interleaved, true or false"
            )
    return Rule(tuple(to), **fields)
