"""`import`, on dumps of an independent port in the forms that engines write."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensor_files
from numpy_port import F32, Port
from support import SAMPLES
from tensor_files import BF16

TOKENS = np.random.default_rng(11).integers(0, 128896, 44)
PASSES = [slice(0, 33), *(slice(p, p + 1) for p in range(33, 44))]
SAMPLE_MAP = SAMPLES / "two_ranks.map.json"


class ShardedPort(Port):
    """Takes o_proj on two ranks, and adds their FP32 sums."""

    def linear(self, name, x, weight):
        if name != "attn_out":
            return super().linear(name, x, weight)
        halves = zip(np.split(x, 2, 1), np.split(self.w(weight + ".weight"), 2, 1), strict=True)
        self.partials[self.layer] = [inputs @ matrix.T for inputs, matrix in halves]
        return self.round(name, sum(self.partials[self.layer]))

    def run(self, *args, **options):
        self.partials = {}
        return super().run(*args, **options)


@pytest.fixture(scope="module")
def port(mini_folder):
    return ShardedPort(mini_folder)


@pytest.fixture(scope="module")
def taps(port):
    return port.run(TOKENS)


@pytest.fixture
def dump(tmp_path):
    (tmp_path / "dump").mkdir()
    np.save(tmp_path / "dump/tokens.npy", TOKENS)
    return tmp_path / "dump"


@pytest.fixture
def request_for(tmp_path, dump):
    def arguments(rules, model="synth:mini", **more):
        path = rules if isinstance(rules, Path) else tmp_path / "map.json"
        if path != rules:
            path.write_text(json.dumps({"tokens": "tokens.npy", "taps": rules} | more))
        return "import", dump, "--map", path, "--model", model, "--out", tmp_path / "t.safetensors"

    return arguments


@pytest.fixture
def imported(step5, request_for, tmp_path):
    def run(rules, **more):
        step5(*request_for(rules, **more))
        return tmp_path / "t.safetensors"

    return run


def write_two_ranks(port, taps, folder):
    """A file for each rank and pass, under an engine's own names."""

    def of_rank(rank, layer):
        def tap(name):
            return taps[f"layers.{layer}.{name}"]

        def share(name, axis=1):
            return np.split(tap(name), 2, axis)[rank]

        values = {
            "input_layernorm": tap("attn_norm"),
            "qkv_proj": np.concatenate([share(f"{n}_proj") for n in "qkv"], 1).astype(BF16),
            "g_proj": share("g_proj"),
            "rotary.q": share("q_rope"),
            "rotary.k": share("k_rope"),
            "attn": share("attn_heads"),
            "gated": share("attn_gated"),
            "o_proj": port.partials[layer][rank],
            "residual": tap("attn_residual"),
            "post_attention_layernorm": tap("ffn_norm"),
        }
        if f"layers.{layer}.mlp_out" in taps:
            fused = np.concatenate([share("mlp_gate"), share("mlp_up")], 1)
            return values | {"gate_up_proj": fused, "act": share("mlp_act"), "ffn": tap("mlp_out")}
        fused = np.stack([share("expert_gate", 2), share("expert_up", 2)], -1)
        ids = tap("router_ids").astype(np.int32)
        return values | {"topk_ids": ids, "w13": fused, "ffn": tap("ffn_out")}

    for rank in range(2):
        whole = {
            f"model.layers.{layer}.{name}": value
            for layer in range(5)
            for name, value in of_rank(rank, layer).items()
        } | {"input_ids": TOKENS}
        for step, rows in enumerate(PASSES):
            part = {name: value[rows] for name, value in whole.items()}
            tensor_files.save(part, folder / f"rank{rank}" / f"pass{step}.safetensors")


@pytest.mark.parametrize(("window", "status"), [(24, 0), (25, 1)])
def test_two_ranks_with_fused_qkv_get_the_plain_findings(
    step5, mini_folder, dump, imported, save, window, status
):
    port = ShardedPort(mini_folder)
    port.config["sliding_window"] = window
    taps = port.run(TOKENS)
    write_two_ranks(port, taps, dump)
    trace = imported(SAMPLE_MAP)
    got = tensor_files.load(trace)
    assert len(got) == 1 + 5 * 14 + 3 * 3 + 2 * 3
    for name, value in got.items():
        assert np.array_equal(value.astype(np.float64).ravel(), taps[name].ravel()), name

    plain = save({name: taps[name] for name in got})
    sharded, whole = (step5.check(t, "--layers", "0,2,4", status=status) for t in (trace, plain))
    assert sharded | {"trace": ""} == whole | {"trace": ""}
    assert {f["cause"] for f in sharded["findings"]} == ({"window-off-by-one"} if status else set())


def test_one_raw_file_for_each_layer(step5, taps, dump, imported):
    for layer in range(8):
        (dump / f"l_out-{layer:03}.bin").write_bytes(
            b"HEAD" + taps[f"layers.{layer}.out"].tobytes()
        )
    padded = np.pad(taps["logits"], ((0, 0), (0, 128))).astype(BF16)
    padded.tofile(dump / "logits_1699.bin")
    trace = imported(
        [
            {"to": "out", "file": "l_out-{layer}.bin", "dtype": "F32", "offset": 4},
            {"to": "logits", "file": "logits_*.bin", "dtype": "BF16"},
        ]
    )
    report = step5.check(trace)
    assert (report["verdict"], len(report["taps"])) == ("conformant", 9)


@pytest.mark.parametrize(
    ("stored", "keys"),
    [
        (lambda q: q.swapaxes(0, 1), {"transpose": True}),
        (lambda q: q.reshape(44, -1).T.copy(), {"transpose": True}),
        (lambda q: q.swapaxes(0, 1)[None], {"transpose": [0, 2, 1, 3]}),
        (lambda q: q.swapaxes(0, 1).ravel(), {"shape": [8, -1, 192], "transpose": True}),
        (lambda q: q.astype(BF16).view(np.uint16), {"dtype": "BF16"}),
        (lambda q: q.astype(BF16), {"dtype": "BF16"}),
        (lambda q: np.asfortranarray(q.astype(">f4")), {}),
    ],
)
def test_layouts_and_types(taps, dump, imported, stored, keys):
    np.save(dump / "q.npy", stored(taps["layers.2.q_rope"]))
    got = tensor_files.load(imported([{"to": "layers.2.q_rope", "file": "q.npy"} | keys]))
    assert np.array_equal(got["layers.2.q_rope"].astype(F32), taps["layers.2.q_rope"])


def test_interleaved_groups_blocks_and_copied_kv_heads(taps, dump, imported):
    q, k, v, gate, up = (
        taps[f"layers.0.{n}"] for n in ("q_proj", "k_proj", "v_proj", "mlp_gate", "mlp_up")
    )
    np.save(dump / "grouped.npy", np.concatenate([x.reshape(44, 2, -1) for x in (q, k, v)], 2))
    np.save(dump / "blocks.npy", np.stack([x.reshape(44, -1, 16) for x in (gate, up)], 2))
    for rank in range(4):  # more ranks than KV groups
        parts = [np.split(q, 4, 1)[rank], *(np.split(x, 2, 1)[rank // 2] for x in (k, v))]
        np.save(dump / f"tp{rank}.npy", np.concatenate(parts, 1))

    def qkv(layer):
        return [f"layers.{layer}.{name}_proj" for name in "qkv"]

    glu = ["layers.0.mlp_gate", "layers.0.mlp_up"]
    rules = [
        {"to": qkv(0), "file": "grouped.npy", "split": "interleaved"},
        {"to": qkv(1), "file": "tp{rank}.npy", "ranks": "join"},
        {"to": glu, "file": "blocks.npy", "split": "interleaved", "block": 16},
    ]
    got = tensor_files.load(imported(rules))
    for name, value in zip(qkv(0) + qkv(1) + glu, [q, k, v, q, k, v, gate, up], strict=True):
        assert np.array_equal(got[name].reshape(44, -1), value), name


def test_hidden_plus_residual_from_the_next_layers_inputs(taps, dump, imported):
    tensors = {}
    for layer in range(3):
        tensors[f"in.{layer + 1}.hidden"] = taps[f"layers.{layer}.mlp_out"].astype(BF16)
        tensors[f"in.{layer + 1}.residual"] = taps[f"layers.{layer}.attn_residual"]
    tensor_files.save(tensors | {"in.0.hidden": taps["embed"]}, dump / "all.safetensors")
    rule = {
        "to": "out",
        "tensor": "in.{layer+1}.hidden",
        "plus": {"tensor": "in.{layer+1}.residual"},
    }
    got = tensor_files.load(imported([rule]))
    assert all(np.array_equal(got[f"layers.{n}.out"], taps[f"layers.{n}.out"]) for n in range(3))


@pytest.mark.parametrize(
    ("parts", "keys", "verdict"),
    [(F32, {}, "conformant"), (BF16, {}, "approximate"), (F32, {"round": "F32"}, "approximate")],
)
def test_a_sum_of_ranks_keeps_the_engines_roundings(
    step5, port, taps, dump, request_for, tmp_path, parts, keys, verdict
):
    tensors = {f"part{rank}": x.astype(parts) for rank, x in enumerate(port.partials[0])}
    tensor_files.save(tensors | {"gated": taps["layers.0.attn_gated"]}, dump / "o.safetensors")
    rules = [
        {"to": "layers.0.attn_gated", "tensor": "gated"},
        {"to": "layers.0.attn_out", "tensor": "part{rank}", "ranks": "add"} | keys,
    ]
    assert ("rounded to 16 bits" in step5(*request_for(rules)).stderr) == (parts is BF16)
    report = step5.check(tmp_path / "t.safetensors", "--no-gaps", "--require", "approximate")
    assert report["verdict"] == verdict


def test_the_indexers_taps_grow_from_pass_to_pass(step5, taps, dump, imported):
    names = ("index_q", "index_weights", "summaries", "region_scores", "region_ids")
    q, weights, summaries, scores, ids = (taps[f"layers.3.{name}"] for name in names)
    for step, rows in enumerate([slice(0, 5), slice(5, 33), *PASSES[1:]]):
        tensors = {
            "index_q": q[rows],
            "index_weights": weights[rows],
            "summaries": summaries[rows.start // 8 : rows.stop // 8],
            "region_scores": scores[rows, :, : rows.stop // 8],
            "region_ids": ids[rows, :, : rows.stop // 8].astype(F32),
        }
        tensor_files.save(tensors, dump / f"{step}.safetensors")
    rules = [{"to": f"layers.3.{n}", "file": "{step}.safetensors", "tensor": n} for n in names]
    report = step5.check(imported(rules), "--no-gaps")
    assert [(tap["tap"], tap["rows"]) for tap in report["taps"]] == [
        ("layers.3.region_scores", 44),
        ("layers.3.region_ids", 44),
    ]


@pytest.mark.parametrize(
    ("rows", "positions"),
    [
        ([0, 1], "first"),
        ([42, 43], "last"),
        ([9, 4], [9, 4]),
        ([7, 30], {"file": "at.npy"}),
        ([43], None),
    ],
)
def test_some_rows_are_placed(step5, taps, dump, imported, rows, positions):
    np.save(dump / "x.npy", taps["embed"][rows])
    np.save(dump / "at.npy", rows)
    report = step5.check(imported([{"to": "embed", "file": "x.npy", "positions": positions}]))
    assert (report["verdict"], report["taps"][0]["rows"]) == ("exact", len(rows))


def test_two_rules_join_prefill_and_decode(step5, taps, dump, imported):
    np.save(dump / "prefill0.npy", taps["embed"][:20])
    np.save(dump / "prefill1.npy", taps["embed"][20:33])
    for position in range(33, 44):
        np.save(dump / f"decode{position}.npy", taps["embed"][position])
    rules = [
        {"to": "embed", "file": "prefill{rank}.npy", "ranks": "rows"},
        {"to": "embed", "file": "decode{step}.npy"},
        {"to": "logits", "file": "absent.npy", "optional": True},
    ]
    assert step5.check(imported(rules))["verdict"] == "exact"


X = {"to": "embed", "file": "x0.npy"}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            X | {"transposed": True},
            r'key "taps\[0\].transposed" is unknown; .* taps\[0\].transpose$',
        ),
        (X | {"plus": {"fiel": "x1.npy"}}, r'key "taps\[0\].plus.fiel" is unknown; .*plus.file$'),
        (X | {"to": "embedd"}, "the nearest is embed"),
        (X | {"to": "out"}, "expected layers.N. before the tap"),
        (X | {"to": "layers.0.ffn_out"}, "layers that lack ffn_out"),
        (X | {"file": "y0.npy"}, "matches nothing .* the nearest is file x0.npy"),
        (X | {"file": "x{gpu}.npy"}, "placeholders are"),
        (X | {"file": "x*.npy"}, "matches both"),
        (X | {"file": "x{rank}.npy"}, "no key ranks"),
        (X | {"file": "x{rank}.npy", "ranks": "same"}, "x1.npy: has another embed than rank 0"),
        (X | {"file": "x{rank}.npy", "ranks": "join"}, "rows of 128 values .* each of 2 ranks"),
        (X | {"file": "lone{rank}.npy", "ranks": "add"}, "no counterpart for rank 0"),
        (X | {"file": "x{step}.npy"}, "gives 88 rows of embed, expected 44"),
        (X | {"file": "short.npy"}, "gives 40 rows of embed, expected 44, or a key positions"),
        (X | {"file": "short.npy", "positions": [0] * 40}, "at most once"),
        (X | {"plus": {"file": "short.npy"}}, "plus gives 40 rows"),
        (X | {"transpose": True}, "is it transposed"),
        (X | {"shape": [7, -1]}, r"fill \[7, -1\]"),
        (X | {"dtype": "BF16"}, "is F32 .* expected BF16"),
        (X | {"file": "odd.bin"}, "has no dtype"),
        (X | {"file": "odd.bin", "dtype": "F32"}, "odd.bin: has 7 bytes"),
        (X | {"file": "tokens.npy"}, "expected floats"),
    ],
)
def test_a_bad_map_or_dump_is_refused_by_name(step5, taps, dump, request_for, rule, message):
    x = taps["embed"]
    for name, value in {"x0": x, "x1": 2 * x, "lone1": x, "short": x[:40]}.items():
        np.save(dump / f"{name}.npy", value)
    (dump / "odd.bin").write_bytes(bytes(7))
    arguments = request_for([rule])
    assert re.search(message, step5.refusal(*arguments).strip())
    assert not arguments[-1].exists()


def test_inputs_are_kept_and_what_is_left_out_is_said(step5, taps, dump, request_for):
    tensor_files.save({"x": taps["embed"], "y": taps["embed"]}, dump / "d.safetensors")
    arguments = request_for([{"to": "embed", "tensor": "x"}])
    assert "leaves out 1 of the dump's files and tensors" in step5(*arguments).stderr
    step5.refusal(*arguments[:-1], dump / "d.safetensors")
    assert set(tensor_files.load(dump / "d.safetensors")) == {"x", "y"}
    assert 'key "token" is unknown' in step5.refusal(*request_for([X], token="tokens.npy"))
    assert "a later step5" in step5.refusal(*request_for([X], version=2))
