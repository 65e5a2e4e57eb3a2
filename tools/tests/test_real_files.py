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
from support import SAMPLES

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
