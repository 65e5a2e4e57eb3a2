"""Names in which {n} stands for a layer."""

import re


def layer_pattern(name: str) -> re.Pattern[str]:
    """A full match has the layer in its group `n`, if the name has one."""
    return re.compile(r"(?P<n>\d+)".join(map(re.escape, name.split("{n}", 1))))
