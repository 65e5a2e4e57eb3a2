#!/usr/bin/env python3
"""Runs Hugging Face tokenizers beside step5. Needs `pip install tokenizers`.

compare   checks that both give the same ids, and times both on one thread
fixtures  remakes the synthetic tokenizer and records that library's ids for it;
          this needs tokenizers 0.23, since 1.0 cannot train
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "fixtures" / "text"

SPLITS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    (
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    ).replace(r"\r\n", "\r\n"),
]
SPECIAL_MARKERS = {
    "<\uff5cbegin\u2581of\u2581sentence\uff5c>": 0,
    "<im_patch>": 128001,
    "<|im_start|>": 128006,
    "<|im_end|>": 128007,
}
MARKERS = SPECIAL_MARKERS | {
    "<tool_call>": 128008,
    "</tool_call>": 128009,
    "<tool_response>": 128010,
    "</tool_response>": 128011,
    "<tool_calls>": 128012,
    "</tool_calls>": 128013,
    "<think>": 128798,
    "</think>": 128799,
}
IDS_DIFFER = 3  # an exit status that no traceback gives
FIRST_BYTE_ID = 3  # as in the release, where 1 and 2 are stop ids
DOCUMENT_CHARACTERS = 4096  # the library is slower on one long text than on many short ones

Encoder = Callable[[list[str]], list[Any]]


def field_of_cases(name: str, key: str) -> list[str]:
    with (FIXTURES / name).open(encoding="utf-8") as lines:
        return [json.loads(line)[key] for line in lines]


def train_synthetic(texts: list[str]) -> dict[str, Any]:
    """Trains without the splits, so that merges cross them and a wrong split changes the ids."""
    if not hasattr(tokenizers, "trainers"):
        raise ValueError(f"tokenizers {tokenizers.__version__} cannot train; install 0.23")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS]
    pipeline = pre_tokenizers.Sequence([*splits, to_bytes])
    prose = field_of_cases("chat.jsonl", "expect") + field_of_cases("tool-calls.jsonl", "output")
    for marker in MARKERS:
        prose = [part for text in prose for part in text.split(marker)]
    for split in splits:
        prose = [piece for text in prose for piece, _ in split.pre_tokenize_str(text)]

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = to_bytes
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2048,
        max_token_length=32,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts + prose, trainer)
    tokenizer.pre_tokenizer = pipeline
    tokenizer.decoder = decoders.ByteLevel()

    file: dict[str, Any] = json.loads(tokenizer.to_str())
    learned = {token: rank + FIRST_BYTE_ID for token, rank in file["model"]["vocab"].items()}
    # The library renumbers added tokens unless the vocabulary holds them too.
    file["model"]["vocab"] = learned | MARKERS
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    file["added_tokens"] = [
        {"id": token, "content": text, **flags, "special": text in SPECIAL_MARKERS}
        for text, token in MARKERS.items()
    ]
    return file


def write_fixtures() -> int:
    texts = field_of_cases("tokenizer.jsonl", "text")
    source = json.dumps(train_synthetic(texts), ensure_ascii=False) + "\n"
    (FIXTURES / "synthetic.tokenizer.json").write_text(source, encoding="utf-8")
    answers = [encoding.ids for encoding in encodings(load_encoder(source), texts)]
    lines = [json.dumps({"ids": ids}, separators=(",", ":")) + "\n" for ids in answers]
    (FIXTURES / "synthetic-ids.jsonl").write_text("".join(lines), encoding="utf-8")
    return 0


def load_encoder(source: str) -> Encoder:
    """The library's fastest call, which tracks no offsets, on one thread."""
    tokenizer: Any = Tokenizer.from_str(source)  # its methods depend on the version
    if tokenizers.__version__.startswith("0."):
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        return partial(tokenizer.encode_batch_fast, add_special_tokens=False)
    tokenizers.set_max_threads(1)
    return partial(tokenizer.compile().encode_batch, add_special_tokens=False)


def encodings(encode: Encoder, texts: list[str]) -> Iterator[Any]:
    for at in range(0, len(texts), 64):
        yield from encode(texts[at : at + 64])


def run_step5(options: argparse.Namespace, flag: str, text: str) -> tuple[str, str]:
    command = [options.step5, "tokenize", "--tokenizer", options.tokenizer, flag]
    result = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if result.returncode != 0:
        raise ValueError(result.stderr.decode().strip())
    return result.stdout.decode(), result.stderr.decode()


def cut_into_documents(text: str) -> list[str]:
    return [text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(text), DOCUMENT_CHARACTERS)]


def every_code_point() -> str:
    """Each among a letter, a sign, a digit and spaces, where its class decides the cuts."""
    characters = (chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    return "".join(f"a{c}! {c}{c}123 {c} " for c in characters)


def shuffled_cases(count: int) -> Iterator[str]:
    """Seeded splices of the suite's texts, which are rich in awkward neighbours."""
    draw = random.Random(1)
    texts = [text[:80] for text in field_of_cases("tokenizer.jsonl", "text") if text]
    for text in draw.choices(texts, k=count):
        yield text if draw.random() < 0.5 else text[draw.randrange(len(text)) :]


def ids_agree(options: argparse.Namespace, encode: Encoder, name: str, text: str) -> bool:
    documents = cut_into_documents(text)
    cases = "".join(json.dumps({"text": document}) + "\n" for document in documents)
    answers = run_step5(options, "--jsonl", cases)[0].splitlines()
    expected = [list(encoding.ids) for encoding in encodings(encode, documents)]
    differing = [
        document
        for document, ids, answer in zip(documents, expected, answers, strict=True)
        if json.loads(answer)["ids"] != ids
    ]
    print(
        f"{name}: {len(text.encode()) / 1e6:.1f} MB, {sum(map(len, expected))} ids, "
        f"{len(differing)} of {len(documents)} documents differ"
    )
    if differing:
        print(f"  the first starts with {differing[0][:60]!a}")
    return not differing


def compare_speed(options: argparse.Namespace, source: str, text: str) -> None:
    documents = cut_into_documents(text)
    ours, theirs = [], []
    for _ in range(options.repeats):
        ours.append(float(run_step5(options, "--time", text)[1].split("=")[-1]))
        encode = load_encoder(source)  # anew, so that no run finds the last one's words cached
        start = time.process_time()
        for _ in encodings(encode, documents):
            pass
        theirs.append(time.process_time() - start)
    megabytes = len(text.encode()) / 1e6
    rates = {"step5": megabytes / min(ours), "tokenizers": megabytes / min(theirs)}
    print(
        f"one thread, CPU time, best of {options.repeats}: step5 {rates['step5']:.1f} MB/s, "
        f"tokenizers {tokenizers.__version__} {rates['tokenizers']:.1f} MB/s"
    )
    if options.json:
        Path(options.json).write_text(
            json.dumps(rates | {"version": tokenizers.__version__}) + "\n", encoding="utf-8"
        )


def compare(options: argparse.Namespace) -> int:
    source = Path(options.tokenizer).read_text(encoding="utf-8")
    encode = load_encoder(source)
    corpus = "".join(Path(path).read_bytes().decode() for path in options.files)
    texts = {"files": corpus} if corpus else {}
    texts["spliced cases"] = "".join(shuffled_cases(200_000))
    if options.code_points:
        texts["every code point"] = every_code_point()
    agreed = [ids_agree(options, encode, name, text) for name, text in texts.items()]
    if options.repeats > 0:
        compare_speed(options, source, corpus or texts["spliced cases"])
    return 0 if all(agreed) else IDS_DIFFER


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("fixtures")
    comparing = commands.add_parser("compare")
    comparing.add_argument("files", nargs="*", help="UTF-8 text to compare and to time")
    comparing.add_argument("--tokenizer", default=str(FIXTURES / "synthetic.tokenizer.json"))
    comparing.add_argument("--step5", default=str(ROOT / "build" / "step5"))
    comparing.add_argument("--repeats", type=int, default=3, help="timed runs; 0 for none")
    comparing.add_argument("--code-points", action="store_true", help="also try every one")
    comparing.add_argument("--json", help="write the two speeds, in MB/s, to this file")
    options = parser.parse_args()

    try:
        return compare(options) if options.command == "compare" else write_fixtures()
    except (OSError, ValueError) as error:
        print(f"hf_tokenizers.py: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
