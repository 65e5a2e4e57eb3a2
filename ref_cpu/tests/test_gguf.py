"""A GGUF as an overlay, beside what the gguf package makes of the same bytes."""

import gguf
import numpy as np
import pytest

TYPES = gguf.GGMLQuantizationType
MODEL = "synth:mini:1:vocab_size=64:num_hidden_layers=1"


def write(path, data, kind):
    writer = gguf.GGUFWriter(path, "step35")
    writer.add_array("words", ["a", "bc"])
    writer.add_tensor("blk.0.attn_k.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind):
    """Of a matrix of 384 × 256, with finite scales."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    count = 384 * 256 // length
    blocks = np.random.default_rng(1).integers(0, 256, (2 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        is_tame = (np.abs(gguf.dequantize(blocks, kind)) < 1e30).all(1)
    return blocks[is_tame][:count].reshape(384, -1)


@pytest.mark.parametrize(
    "name",
    [
        "BF16",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "Q2_K",
        "Q3_K",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "IQ4_NL",
    ],
)
def test_every_type_gives_the_packages_values(step5, save, tmp_path, name):
    blocks = random_blocks(TYPES[name])
    values = gguf.dequantize(blocks, TYPES[name])
    # Each row of the identity picks one column of the weights.
    trace = save(
        {
            "tokens": np.zeros(256, np.int32),
            "layers.0.attn_norm": np.eye(256, dtype=np.float32),
            "layers.0.k_proj": np.ascontiguousarray(values.T),
        }
    )
    (tmp_path / "f32.json").write_text('{"activations": "f32"}')
    options = "--weights", write(tmp_path / "w.gguf", blocks, TYPES[name]), "--trust-weights"
    # The identity is no true attn_norm, so the check as a whole fails.
    report = step5.check(trace, *options, "--profile", tmp_path / "f32.json", model=MODEL, status=1)
    (product,) = [tap for tap in report["taps"] if tap["tap"].endswith("k_proj")]
    assert (product["verdict"], product["relative_error"]) == ("conformant", 0)


def test_a_spoilt_file_is_refused(step5, tmp_path):
    path = write(tmp_path / "w.gguf", random_blocks(TYPES.Q8_0), TYPES.Q8_0)
    whole = path.read_bytes()
    for spoilt, complaint in [
        (whole[:-40], "ends inside tensor blk.0.attn_k.weight"),
        (whole[:60], "expected a whole GGUF file"),
        (b"GGML" + whole[4:], "does not begin with GGUF"),
        (whole[:8] + bytes([255] * 8) + whole[16:], "has a size of"),
    ]:
        path.write_bytes(spoilt)
        assert complaint in step5.refusal("check-weights", "--model", MODEL, path)
    write(path, np.zeros((384, 66), np.uint8), TYPES.IQ2_XXS)
    assert "step5-gguf-overlay converts" in step5.refusal("check-weights", "--model", MODEL, path)
    write(path, np.zeros((256, 384), np.float32), TYPES.F32)
    assert "expected [384, 256]" in step5.refusal("check-weights", "--model", MODEL, path)
