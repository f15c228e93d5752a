import json
import zlib

import numpy as np
import pytest
from safetensors.numpy import save

from parser.common.safetensors_io import dump_arrays, open_arrays

ARRAYS = {"weights": np.arange(6, dtype=np.int32).reshape(2, 3)}
HEADER = {"words": ["año", "cat"], "sizes": {"beam": 5}}


def read_model(path, content):
    path.write_bytes(content)
    with open_arrays(path, "model") as (header, arrays):
        return {key: header[key] for key in HEADER}, {name: array.tolist() for name, array in arrays.items()}


def test_arrays_round_trip(tmp_path):
    actual = read_model(tmp_path / "model", dump_arrays("model", HEADER, ARRAYS))
    assert actual == (HEADER, {"weights": [[0, 1, 2], [3, 4, 5]]})


@pytest.mark.parametrize(
    ("original", "replacement"),
    [(b"cat", b"cut"), (b":5", b":7"), (b"[2,3]", b"[3,2]"), (b"I32", b"F32"), (b"weights", b"weighty")],
)
def test_checksum_covers_header_and_array_layout(tmp_path, original, replacement):
    content = dump_arrays("model", HEADER, ARRAYS).replace(original, replacement, 1)
    with pytest.raises(ValueError, match="header does not match its checksum"):
        read_model(tmp_path / "model", content)


@pytest.mark.parametrize("key", [b"container", b"header_crc32"])
def test_corrupt_key_does_not_disable_header_checksum(tmp_path, key):
    with pytest.raises(ValueError, match="corrupt"):
        read_model(tmp_path / "model", dump_arrays("model", HEADER, ARRAYS).replace(key, key.upper()))


def test_container_version_1_is_read(tmp_path):
    header = {"version": 1, "crc32": zlib.crc32(ARRAYS["weights"].tobytes()), **HEADER}
    assert read_model(tmp_path / "model", save(ARRAYS, {"treephrase-model": json.dumps(header)}))[0] == HEADER


def test_newer_container_version_is_rejected(tmp_path):
    header = {"version": 1, "container": 99}
    with pytest.raises(ValueError, match="container format 99; upgrade treephrase"):
        read_model(tmp_path / "model", save(ARRAYS, {"treephrase-model": json.dumps(header)}))
