"""Past a limit, input is refused by name, with little memory. docs/limits.md lists the limits."""

import json
import os
import resource
import shutil
import struct
import subprocess

import numpy as np
import pytest
from support import ROOT

MEMORY_CAP = 10**9
SAMPLES = ROOT / "tools/tests/samples"
CHECK = ("check", "--model", "synth:mini")
TOKENS = {"dtype": "I32", "shape": [1], "data_offsets": [0, 4]}


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # no measure of speed: it ends a hang


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Each thread reserves address space, which would make the cap depend on the machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def refusal(step5):
    return lambda *args, **options: step5.refusal(*args, preexec_fn=cap, **options)


@pytest.fixture
def file(tmp_path):
    def write(content, name="input.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


@pytest.fixture
def tensors(tmp_path):
    def write(header, data_bytes=4, name="input.safetensors"):
        """The data are zeros, and take no room on the disk."""
        text = (header if isinstance(header, str) else json.dumps(header)).encode()
        with (tmp_path / name).open("wb") as out:
            out.write(struct.pack("<Q", len(text)) + text)
            out.truncate(8 + len(text) + data_bytes)
        return tmp_path / name

    return write


def many_keys(count, value):
    return "{" + ",".join(f'"{key}":{value}' for key in range(count)) + "}"


def tokenizer_with(**changes):
    return json.loads((ROOT / "fixtures/text/synthetic.tokenizer.json").read_text()) | changes


def splitting_by(*patterns):
    steps = [{"type": "Split", "behavior": "Isolated", "pattern": {"Regex": p}} for p in patterns]
    sequence = {"type": "Sequence", "pretokenizers": [*steps, {"type": "ByteLevel"}]}
    return tokenizer_with(pre_tokenizer=sequence)


def parse_request(properties, definitions, output=""):
    parameters = {"properties": properties, "$defs": definitions}
    return json.dumps({"tools": [{"name": "f", "parameters": parameters}], "output": output})


@pytest.mark.parametrize(
    "args",
    [
        ("record", "--model", "synth:mini", "--tokens", "/dev/zero", "--out", "unused"),
        ("merge", "/dev/zero"),
        ("frame", "-"),
        ("tokenize", "--tokenizer", "synth:mini"),
    ],
)
def test_a_file_without_end(refusal, args, tmp_path):
    with open("/dev/zero") as zeros:
        assert "expected at most 268435456 bytes" in refusal(*args, stdin=zeros, cwd=tmp_path)


def test_a_pipe_without_end(refusal):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as lines:
        message = refusal("tokenize", "--tokenizer", "synth:mini", stdin=lines.stdout)
    assert f"expected at most {MEMORY_CAP // 3} bytes from a pipe" in message


@pytest.mark.parametrize(
    ("args", "limit"),
    [
        (("merge",), 2**28),
        (("frame",), 2**28),
        (("inspect",), 2**28),
        (("tokenize", "--text", "a", "--tokenizer"), 2**28),
        (("tokenize", "--tokenizer", "synth:mini"), MEMORY_CAP),
    ],
)
def test_a_file_larger_than_the_memory(refusal, file, args, limit):
    path = file("{")
    os.truncate(path, 2 * MEMORY_CAP)
    assert f"expected at most {limit} bytes" in refusal(*args, path)


def test_plain_text_may_be_longer_than_json(step5, file):
    """The text is one token over and over, since real text of this length is slow to encode."""
    word, count = "a" * 4096, 2**16 + 1
    tokenizer = file(tokenizer_with(added_tokens=[{"id": 5000, "content": word}]))
    done = step5("tokenize", "--tokenizer", tokenizer, input=word * count)
    assert done.stdout.split() == ["5000"] * count


def test_ids_to_decode_may_outnumber_a_prompt(step5, tmp_path):
    decode, count = ("tokenize", "--tokenizer", "synth:mini", "--decode"), 2**24 + 1
    np.save(tmp_path / "ids.npy", np.full(count, 65, np.uint8))
    text = step5(*decode, tmp_path / "ids.npy").stdout
    assert (len(text), set(text)) == (count, {step5(*decode, input="65").stdout})


def test_a_line_without_end(refusal):
    message = refusal("parse", "--jsonl", "/dev/zero")
    assert "line 1 is too long, expected at most 134217728 bytes" in message


@pytest.mark.parametrize("length", [4095, 4096, 4097, 8192])
@pytest.mark.parametrize("end", ["", "\n"])
def test_a_line_is_whole_wherever_its_parts_end(step5, length, end):
    thought = "a" * (length - len('{"output": ""}'))
    line = json.dumps({"output": thought})
    answers = step5("parse", "--jsonl", input=f"{line}\n\n{line}{end}").stdout.splitlines()
    assert [json.loads(answer)["reasoning"] for answer in answers] == [thought, thought]


def test_header_size(refusal, tensors):
    path = tensors("{", data_bytes=100_000_000)
    with path.open("r+b") as out:
        out.write(struct.pack("<Q", 100_000_001))
    assert "header of 100000001 bytes, expected at most 100000000" in refusal(*CHECK, path)


def test_tensor_count(refusal, tensors, file, tmp_path):
    path = tensors(many_keys(2**20 + 1, '{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'))
    assert "at most 1048576 tensors" in refusal(*CHECK, path)
    file((ROOT / "fixtures/configs/mini.json").read_text(), "config.json")
    file('{"weight_map":' + many_keys(2**20 + 1, '"a"') + "}", "model.safetensors.index.json")
    assert "at most 1048576 tensors" in refusal("inspect", tmp_path)


def test_json_values(refusal, file):
    path = file('{"a":[' + "0," * 10**7 + "0]}")
    assert "at most 10000000 values" in refusal("diff", path, path)
    assert "at most 10000000 values" in refusal("frame", path)


def test_json_depth(refusal, file):
    path = file('{"a":' * 10**6)
    assert "nested at most 64 deep" in refusal("diff", path, path)
    assert "nested over 256 deep" in refusal("frame", path)


def test_punctuation_in_a_string_is_not_counted(step5):
    thought = '\\"{:,' * (2**20 + 1)
    answer = step5("parse", "--jsonl", input=json.dumps({"output": thought})).stdout
    assert json.loads(answer)["reasoning"] == thought


def test_axes(refusal, tensors, tmp_path):
    assert "at most 64 axes" in refusal(*CHECK, tensors({"tokens": TOKENS | {"shape": [1] * 65}}))
    header = f"{{'descr': '<i4', 'fortran_order': True, 'shape': {(1,) * 65}}}".encode()
    path = tmp_path / "tokens.npy"
    path.write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + bytes(4))
    record = ("record", "--model", "synth:mini", "--tokens", path, "--out", tmp_path / "unused")
    assert "at most 64 axes" in refusal(*record)


def test_elements(refusal, tensors):
    path = tensors({"tokens": TOKENS | {"shape": [2**24, 2**24, 2]}})
    assert "shape[2] is 2, expected an integer from 0 to 1" in refusal(*CHECK, path)


def test_tokens_and_rows(refusal, tensors, tmp_path):
    many = 2**27
    path = tensors({"tokens": {"dtype": "U8", "shape": [many], "data_offsets": [0, many]}}, many)
    assert "at most 16777216 entries" in refusal(*CHECK, path)
    rows = {"dtype": "F8_E4M3", "shape": [many, 1], "data_offsets": [4, 4 + many]}
    path = tensors({"tokens": TOKENS, "embed": rows}, 4 + many)
    assert "at most 16777216 rows" in refusal("diff", path, path)
    np.save(tmp_path / "tokens.npy", np.zeros(2**24 + 1, np.uint8))
    record = ("record", "--model", "synth:mini", "--tokens", "tokens.npy", "--out", "unused")
    assert "at most 16777216 tokens" in refusal(*record, cwd=tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("hidden_size=262145", "expected an integer from 1 to 262144"),
        ("num_hidden_layers=4097", "expected an integer from 1 to 4096"),
        ("hidden_size=262144", "hidden_size times the widest projection is 33789313024"),
        ("moe_intermediate_size=262144:moe_num_experts=65:moe_top_k=65", "moe_top_k times"),
        (
            "num_attention_heads=128:num_attention_groups=128:sparse_indexer_num_heads=128:topk=262144",
            "times topk",
        ),
    ],
)
def test_config_dimensions(refusal, settings, message, tmp_path):
    record = ("record", "--random-tokens", 1, "--out", tmp_path / "unused")
    assert message in refusal(*record, "--model", f"synth:mini:{settings}")


def test_config_keys(refusal, file):
    assert "has 10001 keys, expected at most 10000" in refusal("inspect", file(many_keys(10001, 0)))


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (splitting_by(*["x"] * 64), "at most 64 steps"),
        (splitting_by("(a|aa)+$"), "match limit exceeded"),
        (tokenizer_with(added_tokens=[{"id": 5000, "content": "a" * 4097}]), "at most 4096 bytes"),
        (tokenizer_with(added_tokens=[{"id": 2**22, "content": "a"}]), "from 0 to 4194303"),
    ],
)
def test_tokenizers(refusal, file, tokenizer, message):
    line = json.dumps({"text": "a" * 60 + "!"})
    assert message in refusal("tokenize", "--tokenizer", file(tokenizer), "--jsonl", input=line)


def test_tangled_schemas(step5, refusal):
    count = 4000
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(count)}
    chain[str(count)] = {"type": "integer"}
    call = "</think><tool_call><function=f><parameter=0>7</parameter></function></tool_call>"
    one = parse_request({"0": {"$ref": "#/$defs/0"}}, chain, call)
    reply = json.loads(step5("parse", "--jsonl", input=one).stdout)
    assert reply["tool_calls"][0]["arguments"] == {"0": 7}
    wide = {"all": {"anyOf": [{}] * count}}
    every = parse_request({str(i): {"$ref": "#/$defs/all"} for i in range(count)}, wide)
    assert "too tangled" in refusal("parse", "--jsonl", input=every)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"tensor": "*" * 65}, "at most 64 placeholders and stars"),
        ({"tensor": "*a" * 30 + "b"}, "matches nothing"),  # 10^17 ways not to
        ({"shape": [1] * 65}, "at most 64 axes"),
        ({"transpose": list(range(65))}, "at most 64 axes"),
        ({"shape": [2**31 - 1] * 3 + [-1]}, "at most 281474976710656 elements"),
        ({"to": ["embed"] * 65}, "at most 64 taps"),
        ({"to": "layers.3.region_scores"}, "at most 16777216 rows"),
    ],
)
def test_import_maps(refusal, file, tensors, rule, message, tmp_path):
    empty = {"dtype": "F32", "shape": [2**40, 2, 0], "data_offsets": [4, 4]}
    dump = tensors({"ids": TOKENS, "a" * 60: empty})
    rules = {"tokens": {"tensor": "ids"}, "taps": [{"to": "embed", "tensor": "a*"} | rule]}
    options = ("--model", "synth:mini", "--map", file(rules), "--out", tmp_path / "unused")
    assert message in refusal("import", *options, dump)


def test_a_shard_name_too_long_for_the_file_system(refusal, file, tmp_path):
    folder = shutil.copytree(SAMPLES / "nvfp4-v1", tmp_path / "model")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"]["model.norm.weight"] = "a" * 300
    file(index, "model/model.safetensors.index.json")
    record = ("record", "--model", folder, "--random-tokens", 1, "--out", tmp_path / "unused")
    assert "File name too long" in refusal(*record)


def test_metadata_that_a_conversion_would_rewrite(refusal, file, tmp_path):
    folder = shutil.copytree(SAMPLES / "nvfp4-v1", tmp_path / "model")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["metadata"] = dict.fromkeys(map(str, range(10001)))
    file(index, "model/model.safetensors.index.json")
    message = refusal("convert", "--model", folder, "--out", tmp_path / "unused")
    assert "metadata: has 10001 keys" in message


def test_counts_in_a_report(refusal, file):
    report = json.loads((SAMPLES / "check-v1-shard-0.json").read_text())
    report["taps"][0]["flips"] = 2**63 - 1
    assert "expected an integer from 0 to 4294967296" in refusal("merge", file(report))


def test_the_output_of_a_kernel(refusal, file, tmp_path):
    folder = shutil.copytree(ROOT / "conformance/vectors/tests/sample", tmp_path / "vectors")
    manifest = json.loads((folder / "manifest.json").read_text())
    case = manifest["cases"][0]
    (folder / case["id"] / "w.bin").write_bytes(bytes(2))
    (folder / case["id"] / "rows.bin").write_bytes(bytes(8))
    one = {"dtype": "BF16", "shape": [1, 1], "file": "w.bin"}
    rows = {"dtype": "I64", "shape": [1], "file": "rows.bin"}
    inputs = {"x": one, "weight": one | {"extent": 2**36}, "weight.rows": rows}
    case.update(op="linear", inputs=inputs)
    file(manifest, "vectors/manifest.json")
    assert "expected at most 16777216 elements" in refusal("check-op", folder)


def test_only_the_first_unknown_taps_get_a_spelling_hint(step5, own_taps, save):
    strangers = {f"stranger{i}": own_taps["embed"][:1] for i in range(150)}
    kept = {name: own_taps[name] for name in ("tokens", "embed")}
    warnings = step5.check(save(kept | strangers))["warnings"]
    assert len(warnings) == 150
    assert sum("the nearest valid name" in warning for warning in warnings) == 100
