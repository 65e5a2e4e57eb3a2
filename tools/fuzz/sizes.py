"""Prints the CPU time and peak memory of reading inputs of the usual size, and of larger ones.

Usage: sizes.py [STEP5 [FACTOR...]]. It needs GNU time. docs/limits.md has the figures.
"""

import contextlib
import itertools
import json
import string
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = str(Path(sys.argv[1] if sys.argv[1:] else ROOT / "build/step5").resolve())
LAYERS = 92

# The release's layers and taps, a few elements wide, so that reading is most of the work.
NARROW = (
    "synth:mini:hidden_size=16:vocab_size=16:intermediate_size=16:moe_intermediate_size=16"
    ":share_expert_dim=16:head_dim=6:moe_num_experts=8:moe_top_k=2"
)

Words = list[str]


def step5(*words: str) -> None:
    subprocess.run([PROGRAM, *words], check=True, stdout=subprocess.DEVNULL)


def write(name: str, content: object) -> str:
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def model(factor: int) -> str:
    return f"{NARROW}:num_hidden_layers={LAYERS * factor}"


def checkpoint(factor: int) -> Words:
    settings = [f"--set={setting}" for setting in model(factor).split(":")[2:]]
    step5("synth", "mini", *settings, "--out", f"model{factor}")
    return ["inspect", f"model{factor}"]


def trace(factor: int) -> Words:
    outputs = ("--out", f"trace{factor}", "--digest", f"digest{factor}")
    step5("record", "--model", model(factor), "--random-tokens", "9", *outputs)
    return ["diff", f"trace{factor}", f"trace{factor}"]


def digest(factor: int) -> Words:
    return ["diff", f"digest{factor}", f"digest{factor}", "--accept"]


def check(factor: int) -> Words:
    report = ("--shard", "0/1", "--json", f"report{factor}")
    return ["check", "--model", model(factor), f"trace{factor}", *report]


def report(factor: int) -> Words:
    return ["merge", f"report{factor}", "--json", "merged.json", "--html", "merged.html"]


def trace_files(factor: int) -> Words:
    """A file for each token, and one with the tokens."""
    folder = Path(f"files{factor}")
    folder.mkdir()

    def save(name: str, tensors: dict[str, tuple[str, list[int], bytes]]) -> None:
        header, data = {}, b""
        for key, (dtype, shape, values) in tensors.items():
            offsets = [len(data), len(data) + len(values)]
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
            data += values
        text = json.dumps(header).encode()
        (folder / f"{name}.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)

    count = 1000 * factor
    save("tokens", {"tokens": ("U8", [count], bytes(count))})
    for position in range(count):
        place = ("I32", [1], struct.pack("<i", position))
        save(str(position), {"embed": ("BF16", [1, 16], bytes(32)), "positions": place})
    return ["check", "--model", NARROW, folder.name, "--list-weights"]


def tokenizer(factor: int) -> Words:
    file = json.loads((ROOT / "fixtures/text/synthetic.tokenizer.json").read_text())
    letters = string.ascii_letters
    words = ("".join(w) for size in range(1, 5) for w in itertools.product(letters, repeat=size))
    vocabulary = list(itertools.islice(words, 128_000 * factor))
    file["added_tokens"] = []
    file["model"]["vocab"] = {word: i for i, word in enumerate(vocabulary)}
    file["model"]["merges"] = [f"{word[:-1]} {word[-1]}" for word in vocabulary[len(letters) :]]
    return ["tokenize", "--tokenizer", write("tokenizer.json", file), "--text", "word"]


def token_list(factor: int) -> Words:
    path = write("tokens.json", [3 + i % 1000 for i in range(2**20 * factor)])
    return ["tokenize", "--tokenizer", "synth:mini", "--decode", path]


def chat(factor: int) -> Words:
    turn = [{"role": role, "content": "word " * 1000} for role in ("user", "assistant")]
    return ["frame", write("chat.json", turn * 500 * factor)]


def tool_calls(factor: int) -> Words:
    names = [str(i) for i in range(1000 * factor)]
    parameters = {
        "properties": {name: {"$ref": f"#/$defs/{name}"} for name in names},
        "$defs": {name: {"type": "integer"} for name in names},
    }
    arguments = "".join(f"<parameter={name}>1</parameter>" for name in names)
    output = f"</think><tool_call><function=f>{arguments}</function></tool_call>"
    request = {"tools": [{"name": "f", "parameters": parameters}], "output": output * 10}
    return ["parse", "--jsonl", write("calls.jsonl", request)]


def cost(words: Words) -> str:
    timed = ["time", "-o", "cost", "-f", "%U %S %M", PROGRAM, *words]
    subprocess.run(timed, check=True, stdout=subprocess.DEVNULL)
    user, system, kilobytes = map(float, Path("cost").read_text().split())
    return f"{user + system:.2f} s, {kilobytes * 1024 / 1e6:.0f} MB"


# Some read what an earlier one wrote.
CASES: list[Callable[[int], Words]] = [
    checkpoint,
    trace,
    digest,
    check,
    report,
    trace_files,
    tokenizer,
    token_list,
    chat,
    tool_calls,
]

if __name__ == "__main__":
    factors = [int(word) for word in sys.argv[2:]] or [1, 10]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for case in CASES:
            costs = " | ".join(cost(case(factor)) for factor in factors)
            print(f"| {case.__name__} | {costs} |", flush=True)
