"""The Python package, with NumPy alone."""

import io
import json

import numpy as np
import pytest
import tensor_files
from safetensors.numpy import load_file

from step5_port import Overlay, PaddedBatch, Request, Trace, Unsupported, Values, serve

ONES = np.ones((3, 4), np.float32)


def saved(trace, folder):
    trace.save(folder / "trace")
    return load_file(folder / "trace")


def test_steps_join_into_an_exact_trace_of_the_same_types(step5, own_taps, tmp_path):
    tokens, logits = own_taps.pop("tokens"), own_taps.pop("logits")
    taps = {name: rows for name, rows in own_taps.items() if not name.endswith("positions")}
    trace = Trace()
    for first, end in (0, 5), (5, 40), (40, 41), (41, 44):
        trace.feed(tokens[None, first:end])
        for name, rows in taps.items():
            if name.endswith("summaries"):
                trace.add(name, rows[first // 8 : end // 8])
            elif name.endswith("region_scores"):
                trace.add(name, rows[first:end, :, : (end - 1) // 8])
            else:
                trace.add(name, rows[None, first:end])
    trace.add("logits", Values("BF16", logits.view(np.uint16)))
    trace.save(tmp_path / "port.safetensors")
    report = step5.check(tmp_path / "port.safetensors", "--require", "exact")
    assert (len(report["taps"]), report["warnings"]) == (len(taps) + 1, [])
    header = (tmp_path / "port.safetensors").read_bytes()[:100_000]
    assert b'"layers.3.summaries":{"dtype":"F8_E4M3"' in header
    assert b'"embed":{"dtype":"BF16"' in header


def test_values_are_copied_whatever_their_layout(tmp_path):
    trace, source = Trace([7, 8, 9]), np.arange(12, dtype=np.float32).reshape(4, 3)
    trace.add("embed", source.T)
    trace.add("final_norm", source.astype(">f4")[:2], positions=[2, 0])
    trace.add("layers.0.region_ids", np.zeros((1, 2, 1), np.uint8), [0])
    trace.add("layers.0.region_ids", np.ones((1, 2, 2), np.uint8), [1])
    expected = source.copy()
    source[:] = 0
    found = saved(trace, tmp_path)
    assert found["embed"].tolist() == expected.T.tolist()
    assert found["final_norm"].tolist() == expected[:2].tolist()
    assert found["final_norm.positions"].tolist() == [2, 0]
    assert found["layers.0.region_ids"][0].tolist() == [[0, 255], [0, 255]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t: t.add("layers.0.q_rope", np.ones((1, 8, 3, 4))), "expected its 3 rows first"),
        (lambda t: t.add("embed", ONES), "embed was added twice at position 0"),
        (lambda t: (t.feed([4]), t.add("embed", ONES[0, :2])), "expected one type and width"),
        (lambda t: t.add("logits", np.ones(3, complex)), "logits is complex128"),
        (lambda t: t.feed([[1, 2], [3, 4]]), "expected one sequence"),
        (lambda t: t.feed([0.5]), "tokens is F64, expected integers"),
        (lambda t: Trace().add("embed", ONES), "expected a call of feed"),
        (lambda t: Values("BF16", ONES), "expected uint16"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, mistake, message):
    trace = Trace([1, 2, 3])
    trace.add("embed", ONES)
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(trace)
        trace.save(tmp_path / "trace")
    assert list(tmp_path.iterdir()) == []


def test_a_padded_batch_is_split_by_sequence(tmp_path):
    traces = [Trace(), Trace()]
    batch = PaddedBatch(traces)
    for tokens in np.array([[0, 5, 6], [7, 8, 9]]), np.array([[3], [0]]):
        batch.feed(tokens, tokens)
        batch.add("embed", tokens[..., None] * [1.0, 10.0])
        batch.add("layers.0.router_ids", tokens.reshape(-1, 1))
        batch.add("logits", tokens[:, -1:] * [1.0, 2.0])
    first, second = (saved(trace, tmp_path) for trace in traces)
    assert first["embed"].tolist() == [[5, 50], [6, 60], [3, 30]]
    assert first["logits.positions"].tolist() == [1, 2]
    assert second["layers.0.router_ids"].ravel().tolist() == second["tokens"].tolist() == [7, 8, 9]
    assert second["logits"].tolist() == [[9, 18]]


def test_an_overlay_appears_whole_and_replaces_only_an_overlay(tmp_path):
    folder = tmp_path / "overlay"
    with Overlay(folder, shard_bytes=100) as overlay:
        for name in "abc":
            overlay.add(name, ONES)
        assert not folder.exists()
    assert [list(load_file(shard)) for shard in sorted(folder.iterdir())] == [["a", "b"], ["c"]]
    with pytest.raises(TypeError, match="expected dequantised floats"), Overlay(folder) as overlay:
        overlay.add("d", ONES)
        overlay.add("e", ONES.astype(np.uint8))
    assert len(list(folder.iterdir())) == 2
    with Overlay(folder) as overlay:
        overlay.add("d", ONES.astype(tensor_files.BF16))
    assert [tensor_files.load(shard)["d"].dtype for shard in folder.iterdir()] == ["bfloat16"]
    with pytest.raises(FileExistsError, match="holds overlay,"), Overlay(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("prefill", "chunk", "sizes"),
    [
        (5, None, [5]),
        (3, None, [3, 1, 1]),
        (3, 2, [2, 1, 1, 1]),
        (0, None, [1] * 5),
        (9, 4, [4, 1]),
    ],
)
def test_steps_follow_the_prefill(prefill, chunk, sizes):
    steps = list(Request([1, 2, 3, 4, 5], prefill, set(), None, set(), None, None).steps(chunk))
    assert ([len(ids) for ids in steps], sum(steps, [])) == (sizes, [1, 2, 3, 4, 5])


def test_one_process_answers_every_job_in_its_own_way(tmp_path, monkeypatch, capsys):
    def model(job):
        (request,) = job.requests
        if job.experts == "nvfp4":
            raise Unsupported("no NVFP4")
        trace = request.trace()
        trace.feed(request.tokens)
        for tap in "embed", "layers.0.k_rope", "layers.0.out", "logits":
            trace.add(tap, ONES)
        trace.save(request.out)
        return tmp_path / "overlay"

    (tmp_path / "cases").write_text('{"text": "a\u2028b"}\n{"text": ""}\n')
    run = {"kind": "model", "experts": "bf16", "tokens": [1, 2, 3], "prefill": 3, "rows": [1]}
    run |= {"taps": ["embed", "layers.0.k_rope", "logits"], "whole": ["layers.0.k_rope"]}
    text = {"kind": "tokenize", "cases": str(tmp_path / "cases")}
    jobs = [run, run | {"experts": "nvfp4"}, run | {"tokens": [1, 2]}, {"kind": "op"}, text]
    for index, job in enumerate(jobs):
        paths = {name: str(tmp_path / f"{name}{index}") for name in ("out", "reply")}
        (tmp_path / str(index)).write_text(json.dumps(job | paths | {"version": 1, "id": index}))
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{tmp_path}/{i}\n" for i in range(1, 5))))

    def tokenize(job):
        job.answer_cases(lambda case: {"ids": [len(case["text"])]})

    serve({"model": model, "tokenize": tokenize}, versions={"me": "1"}, argv=[f"{tmp_path}/0"])
    replies = [json.loads((tmp_path / f"reply{index}").read_text()) for index in range(5)]
    statuses = ["done", "unsupported", "failed", "unsupported", "done"]
    assert [(reply["id"], reply["status"]) for reply in replies] == list(enumerate(statuses))
    assert (replies[0]["weights"], replies[0]["versions"]) == (f"{tmp_path}/overlay", {"me": "1"})
    assert "Traceback" in capsys.readouterr().err
    found = load_file(tmp_path / "out0")
    rows = {name[:-10]: at.tolist() for name, at in found.items() if name.endswith(".positions")}
    assert rows == {"embed": [1], "layers.0.k_rope": [0, 1, 2], "logits": [2]}
    assert (tmp_path / "out4").read_text() == '{"ids": [3]}\n{"ids": [0]}\n'
