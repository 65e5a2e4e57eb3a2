"""Safetensors files as NumPy arrays, through the safetensors package."""

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

BF16 = ml_dtypes.bfloat16
E4M3 = ml_dtypes.float8_e4m3fn
TYPES = {"F32": np.float32, "BF16": BF16, "F8_E4M3": E4M3, "I32": np.int32, "U8": np.uint8}
TYPES |= {"I64": np.int64}


def load(path):
    return {
        name: np.frombuffer(bytes(item["data"]), TYPES[item["dtype"]]).reshape(item["shape"]).copy()
        for name, item in safetensors.deserialize(path.read_bytes())
    }


def save(tensors, path):
    path.parent.mkdir(exist_ok=True)
    safetensors.numpy.save_file({k: np.ascontiguousarray(v) for k, v in tensors.items()}, path)
