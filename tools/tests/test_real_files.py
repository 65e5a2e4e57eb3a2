"""Files as people make them give the clean file's result, or a message that names the cause."""

import gzip
import io
import json
import pickle
import shutil

import checkpoint_files
import numpy as np
import pytest
import safetensors.numpy
import tensor_files
from support import ROOT, SAMPLES

IDS = [5, 6, 7]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n"


def written_by(save, *values, **named):
    file = io.BytesIO()
    save(file, *values, **named)
    return file.getvalue()


def as_on_windows(text):
    return b"\xef\xbb\xbf" + (text + "\n").replace("\n", "\r\n\r\n").encode()


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(SAMPLES / "nvfp4-v1", tmp_path / "my model")


def record(model, *tokens):
    tokens = ("--tokens", *tokens) if tokens else ("--random-tokens", 3)
    return ("record", "--model", model, *tokens, "--out", model.parent / "my trace")


@pytest.mark.parametrize(
    "content",
    [
        b"[[5, 6,\n 7]]",
        b"5,6,7,\n",
        b'"5"\t"6"\t"7"',
        as_on_windows("5\n6\n7"),
        "5 6;7".encode("utf-16"),
        b'{"ids": [5, 6, 7]}',
        as_on_windows('\n{"input_ids": [[5, 6, 7]], "attention_mask": [[1, 1, 1]]}'),
        '{"tokens": [5, 6, 7]}'.encode("utf-16"),
        written_by(np.savetxt, IDS),
        written_by(np.save, np.array([IDS], np.uint16)),
        written_by(np.save, np.array(IDS, ">i8")),
    ],
    ids=lambda content: repr(content[:24]),
)
def test_token_files_in_any_form(step5, model, tmp_path, content):
    (tmp_path / "my ids").write_bytes(content)
    step5(*record(model, tmp_path / "my ids"))
    assert tensor_files.load(tmp_path / "my trace")["tokens"].tolist() == IDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1 128896", "ids: token 128896 at position 1 is outside the vocabulary"),
        (b"1\n2.5", 'ids: line 2 has "2.5", expected a token id'),
        (b"[1, 2", "unclosed list"),
        (b"117,650, 93,728", "without thousands commas"),
        (b"1,,2", "an empty cell"),
        (b"[[1], [2]]", "several lists"),
        (b"", "has no tokens"),
        (b"[1 2 ... 8 9]", 'has "...", expected a token id'),
        (b'{"input_ids": [[1], [2]]}', "input_ids[0] is [1], expected an integer"),
        (b'{"ids": [1], "tokens": [2]}', "exactly one of the keys"),
        (written_by(np.savez, ids=IDS), "is a zip archive"),
        (pickle.dumps(IDS, 4), "is a Python pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_token_file_is_named(step5, model, tmp_path, content, message):
    (tmp_path / "ids").write_bytes(content)
    assert message in step5.refusal(*record(model, tmp_path / "ids"))


@pytest.fixture
def json_inputs(step5, model, tmp_path, monkeypatch):
    """{file: a command that reads it}"""
    monkeypatch.chdir(tmp_path)
    step5(*record(model), "--digest", "digest.json")
    step5("check", "--model", model, "my trace", "--shard", "0/1", "--json", "part.json")
    shutil.copy(tmp_path / "my trace", "dump.safetensors")
    shutil.copy(SAMPLES / "profile-v1.json", "profile.json")
    shutil.copy(SAMPLES.parents[2] / "fixtures/text/synthetic.tokenizer.json", "tokenizer.json")
    values = {
        "map.json": {"tokens": {"tensor": "tokens"}, "taps": [{"to": "embed", "tensor": "embed"}]},
        "messages.json": [{"role": "user", "content": "Grüß dich"}],
    }
    for name, value in values.items():
        (tmp_path / name).write_text(json.dumps(value, indent=1, ensure_ascii=False))
    (tmp_path / "cases.jsonl").write_text('{"output": "a</think>b"}\n{"output": "c"}\n')
    listing = ("check", "--model", model, "my trace", "--list-weights")
    return {
        model / "config.json": record(model),
        model / checkpoint_files.INDEX: record(model),
        model / "hf_quant_config.json": record(model),
        "digest.json": ("diff", "digest.json", "my trace"),
        "part.json": ("merge", "part.json"),
        "profile.json": (*listing, "--profile", "profile.json"),
        "map.json": ("import", "dump.safetensors", "--map=map.json", "--model", model, "--out=t"),
        "tokenizer.json": ("tokenize", "--tokenizer", "tokenizer.json", "--text", "Grüß dich"),
        "messages.json": ("frame", "messages.json"),
        "cases.jsonl": ("parse", "--jsonl", "cases.jsonl"),
    }


def test_json_from_windows_means_the_same(step5, json_inputs, tmp_path):
    for name, command in json_inputs.items():
        clean = step5(*command).stdout
        (tmp_path / name).write_bytes(as_on_windows((tmp_path / name).read_text()))
        assert step5(*command).stdout == clean


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: LFS_POINTER, "is a Git LFS pointer, expected JSON; run `git lfs pull`"),
        (lambda data: b"<!doctype html>\n<html>", "is a web page"),
        (lambda data: data.decode().encode("utf-16"), "UTF-16"),
        (lambda data: b"// mine\n" + data, "line 1"),
    ],
)
def test_what_is_not_json_is_named(step5, json_inputs, tmp_path, spoil, message):
    for name, command in json_inputs.items():
        clean = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(spoil(clean))
        line = step5.refusal(*command)
        assert line.startswith(f"step5: {name}: ")
        assert message in line
        (tmp_path / name).write_bytes(clean)


def test_a_hugging_face_cache(step5, model, tmp_path):
    clean = step5(*record(model)).stdout
    cache = tmp_path / "models--stepfun-ai--Step-5-Preview"
    snapshot = cache / "snapshots/0123abcd"
    snapshot.mkdir(parents=True)
    for file in model.rename(cache / "blobs").iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/blob-{file.name}")
    for file in list((cache / "blobs").iterdir()):
        file.rename(file.with_name(f"blob-{file.name}"))
    model.symlink_to(snapshot)
    assert step5(*record(model)).stdout == clean
    assert "folders in its snapshots/" in step5.refusal(*record(cache))
    for name in ("model-nvfp4-00002-of-00002.safetensors", checkpoint_files.INDEX, "config.json"):
        (snapshot / name).resolve().unlink()
        assert f"a broken link to ../../blobs/blob-{name}" in step5.refusal(*record(model))


def test_a_trace_saved_from_numpy_as_it_comes(step5, own_taps, tmp_path):
    taps = {name: own_taps[name][None] for name in ("embed", "layers.0.out")}
    taps["tokens"] = np.array([own_taps["tokens"].tolist()])
    taps["attention_mask"] = np.ones((1, 44), bool)
    safetensors.numpy.save_file(taps, tmp_path / "my trace.st", metadata={"format": "np"})
    report = step5.check(tmp_path / "my trace.st")
    assert (report["verdict"], len(report["taps"])) == ("exact", 2)
    assert "attention_mask" in report["warnings"][0]


def test_a_trace_saved_from_pytorch(step5):
    """By safetensors.torch.save_file: a batch of one, I64 ids, BF16, FP8, F32 and a mask."""
    trace = SAMPLES / "from-pytorch.safetensors"
    report = step5.check(trace, "--require", "exact")
    assert len(report["taps"]) == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (written_by(np.savez, tokens=IDS), "is a zip archive, as torch.save and numpy.savez write"),
        (written_by(np.save, IDS), "is a .npy array, expected a safetensors file"),
        (LFS_POINTER, "is a Git LFS pointer"),
        (gzip.compress(b"a trace"), "is compressed with gzip"),
    ],
    ids=["npz", "npy", "lfs", "gzip"],
)
def test_what_is_no_trace_is_named(step5, tmp_path, content, message):
    (tmp_path / "trace").write_bytes(content)
    assert message in step5.refusal("check", "--model", "synth:mini", tmp_path / "trace")


def test_a_misspelt_subcommand_gets_the_nearest(step5):
    assert "the nearest is tokenize" in step5.refusal("tokenise", "--text", "a")


def add_tensor(path, name, kind, shape, size):
    whole = path.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    end = len(whole) - start
    entry = {"dtype": kind, "shape": shape, "data_offsets": [end, end + size]}
    header = json.dumps(json.loads(whole[8:start]) | {name: entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + whole[start:] + b"\x07" * size)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("F8_E8M0", 8),
        ("F4", 4),
        ("F6_E2M3", 6),
        ("C64", 64),
        ("F8_E4M3FNUZ", 8),
        ("F8_E5M2FNUZ", 8),
    ],
)
def test_a_tensor_of_a_foreign_type_matters_only_if_it_is_used(step5, tmp_path, kind, size):
    trace = shutil.copy(SAMPLES / "trace-v1.safetensors", tmp_path / "trace.safetensors")
    add_tensor(trace, "scales", kind, [2, 4], size)
    assert step5.check(trace, "--layers", 0)["verdict"] == "exact"
    add_tensor(trace, "layers.5.router_ids", kind, [1, 8], size)
    assert f"is {kind} [1, 8]" in step5.refusal("check", "--model", "synth:mini", trace)

    source = checkpoint_files.write_small(tmp_path / "source", shards=1)
    add_tensor(next(source.glob("*.safetensors")), "scales", kind, [2, 4], size)
    step5("convert", "--model", source, "--out", tmp_path / "converted")
    (shard,) = (tmp_path / "converted").glob("*.safetensors")
    kept = dict(safetensors.deserialize(shard.read_bytes()))["scales"]
    assert (kept["dtype"], kept["shape"], bytes(kept["data"])) == (kind, [2, 4], b"\x07" * size)


def test_a_tokenizer_in_the_second_version_of_the_format_gives_the_same_ids(step5, tmp_path):
    """As tokenizers 1.0 saves it."""
    saved = json.loads((ROOT / "fixtures/text/synthetic.tokenizer.json").read_text())
    splits = saved["pre_tokenizer"]["pretokenizers"]
    assert splits.pop()["type"] == "ByteLevel"
    for split in splits:
        split["pattern"]["Regex"] = {"pattern": split["pattern"]["Regex"], "syntax": "oniguruma"}
    saved["model"]["byte_level"] = True
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(saved | {"version": "2.0", "piece_normalizer": None}))
    cases = step5("text-cases", "tokenize").stdout
    expected = step5("tokenize", "--jsonl", "--tokenizer", "synth:mini", input=cases).stdout
    assert step5("tokenize", "--jsonl", "--tokenizer", path, input=cases).stdout == expected

    splits[0]["pattern"]["Regex"]["syntax"] = "rust"
    path.write_text(json.dumps(saved))
    assert "expected oniguruma" in step5.refusal("tokenize", "--tokenizer", path, "--text", "a")
