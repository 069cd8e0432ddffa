"""GGUF files that the gguf package wrote, against that package's own decoding."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf_blocks import FORMATS, decoded, ggml_type, random_blocks

import treadle as td
from treadle import Tensor, dtypes, nn

rng = np.random.default_rng(0)


def write(path, tensors, fill=lambda writer: None):
    """Each of `tensors` is an array, or a format and its bytes."""
    writer = gguf.GGUFWriter(path, "llama")
    fill(writer)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[1], raw_dtype=ggml_type(tensor[0]))
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("format", FORMATS)
def test_blocks_decode_exactly(tmp_path, on_ref, format):
    shapes = {"panels": (32, 512), "odd rows": (3, 256), "vector": (256,), "experts": (2, 8, 256)}
    stored = {name: (format, random_blocks(format, *shape)) for name, shape in shapes.items()}
    _, tensors = nn.state.gguf_load(write(tmp_path / "m.gguf", stored))
    blocks = {name: tensor.quantized for name, tensor in tensors.items()}
    assert list(tensors) == list(shapes)
    for name, (_, data) in stored.items():
        assert tensors[name].shape == blocks[name].shape == shapes[name]
        np.testing.assert_array_equal(tensors[name].numpy(), decoded(format, data), strict=True)
        np.testing.assert_array_equal(blocks[name].data(), data, strict=True)
        assert sum(field.nbytes() for field in blocks[name].fields.values()) == data.nbytes
    assert {field.shape[0 :: field.ndim - 1] for field in blocks["panels"].fields.values()} == {(2, 16)}


def test_plain_tensors_keep_their_dtypes_and_order(tmp_path):
    names = ["float32", "float16", "float64", "int8", "int16", "int32", "int64"]
    arrays = {name: rng.uniform(-100, 100, (2, 3, 5)).astype(name) for name in names}
    short = gguf.quants.quantize(arrays["float32"], gguf.GGMLQuantizationType.BF16)
    empty = {"no floats": np.zeros((0, 4), np.float32), "no blocks": ("q8_0", np.zeros((0, 34), np.uint8))}
    _, tensors = nn.state.gguf_load(write(tmp_path / "m.gguf", {**empty, **arrays, "bfloat16": ("bf16", short)}))
    assert list(tensors) == [*empty, *names, "bfloat16"]
    for name, array in arrays.items():
        np.testing.assert_array_equal(tensors[name].numpy(), array, strict=True)
    assert tensors["bfloat16"].dtype is dtypes.bfloat16
    np.testing.assert_array_equal(tensors["bfloat16"].numpy().astype(np.float32), decoded("bf16", short))
    assert (tensors["no floats"].shape, tensors["no blocks"].shape) == ((0, 4), (0, 32))


def test_metadata_is_plain_python(tmp_path):
    values = {
        "uint8": 255, "int8": -128, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1, "int32": -3, "float32": 0.5,
        "uint64": 2**64 - 1, "int64": -(2**63), "float64": 0.1, "bool": True, "string": "naïve ▁",
    }  # fmt: skip
    arrays = {"tokens": ["a", "", "é"], "scores": [0.5, -1.0], "nested": [[1, 2], [3]]}

    def fill(writer):
        writer.add_custom_alignment(256)
        writer.add_array("half a character", [b"\xe2\x96", b"a"])
        for kind, value in values.items():
            getattr(writer, f"add_{kind}")(kind, value)
        for key, items in arrays.items():
            writer.add_array(key, items)

    metadata, tensors = nn.state.gguf_load(write(tmp_path / "m.gguf", {"x": np.arange(3, dtype=np.int32)}, fill))
    assert metadata.pop("half a character")[0].encode(errors="surrogateescape") == b"\xe2\x96"
    assert repr(metadata) == repr({"general.architecture": "llama", "general.alignment": 256, **values, **arrays})
    assert tensors["x"].tolist() == [0, 1, 2]


def test_a_vocabulary_needs_no_tensors(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(crafted([text("a") + struct.pack("<IB", 0, 7)], [], data=b"", alignment=1))
    assert nn.state.gguf_load(path) == ({"a": 7}, {})


def test_loading_makes_one_copy_that_later_changes_do_not_reach(tmp_path, on_ref):
    data, floats = random_blocks("q4_k", 256, 2048), rng.standard_normal(64, np.float32)
    path = write(tmp_path / "m.gguf", {"w": ("q4_k", data), "b": floats})
    tracemalloc.start()
    _, tensors = nn.state.gguf_load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.3 * data.nbytes  # The copy itself may take a block that the pool had already.
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    np.testing.assert_array_equal(tensors["w"].numpy(), decoded("q4_k", data))
    np.testing.assert_array_equal(tensors["b"].numpy(), floats)


@pytest.mark.parametrize("had_floats", [False, True])
def test_a_float_model_keeps_the_blocks_that_it_is_given(tmp_path, had_floats):
    data, x = random_blocks("q4_0", 512, 512), rng.standard_normal((1, 512), np.float32)
    layer = nn.Linear(512, 512, bias=False)
    if had_floats:
        layer.weight.replace(Tensor(np.ones((512, 512), np.float32)))
    nn.state.load_state_dict(layer, nn.state.gguf_load(write(tmp_path / "m.gguf", {"weight": ("q4_0", data)}))[1])
    td.counters.reset()
    before = td.counters.live_bytes
    for function in (layer, td.jit(layer.__call__)):
        np.testing.assert_allclose(function(Tensor(x)).numpy(), x @ decoded("q4_0", data).T, atol=1e-3)
    assert td.counters.peak_bytes - before < data.nbytes
    layer.weight += 1  # It is still a float layer.
    np.testing.assert_array_equal(layer.weight.numpy(), decoded("q4_0", data) + 1)


def text(string):
    return struct.pack("<Q", len(string)) + string.encode()


def entry(name="w", sizes=(32, 2), kind=8, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def crafted(keys=(), entries=(), version=3, counts=None, data=bytes(256), alignment=32):
    header = b"".join([b"GGUF", struct.pack("<IQQ", version, *(counts or (len(entries), len(keys)))), *keys, *entries])
    return header + bytes(-len(header) % alignment) + data


DAMAGED = {
    "is not a GGUF file": b"",
    "does not start with": b"PK\3\4" + bytes(60),
    "version 1,": crafted(version=1),
    "big-endian": crafted(version=3 << 24),
    "lists 1,152,921,504,606,846,976 tensors": crafted(counts=(2**60, 0)),
    "lists 1,152,921,504,606,846,976 keys": crafted(counts=(0, 2**60)),
    "name of key 0 needs bytes": crafted([struct.pack("<Q", 2**63)]),
    "'a' lists .* items": crafted([text("a") + struct.pack("<IIQ", 9, 8, 2**62)]),
    "'a' has the unknown type 13": crafted([text("a") + struct.pack("<I", 13)]),
    "'a' has arrays that are nested": crafted([text("a") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 2000]),
    "key 'a' comes twice": crafted([text("a") + struct.pack("<IB", 0, 7)] * 2),
    "alignment must be a positive integer, got 0": crafted([text("general.alignment") + struct.pack("<II", 4, 0)]),
    "tensor 'w' comes twice": crafted(entries=[entry(), entry(offset=96)]),
    "'w' has 4,000,000,000 axes": crafted(entries=[text("w") + struct.pack("<I", 4 * 10**9)]),
    "'w' has the impossible shape": crafted(entries=[entry(sizes=(2**63, 0))]),
    "'w' has the unsupported type 20": crafted(entries=[entry(kind=20)]),
    "'w' has rows of 48, which q8_0's blocks of 32": crafted(entries=[entry(sizes=(48, 2))]),
    "'w' needs bytes .* truncated": crafted(entries=[entry(offset=2**63)]),
    "'w' has the offset 2, which is not aligned": crafted(entries=[entry(offset=2)]),
    "'v' overlaps 'w'": crafted(entries=[entry(), entry("v", offset=32)]),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_refused_with_its_name_and_the_cause(tmp_path, cause):
    (path := tmp_path / "bad.gguf").write_bytes(DAMAGED[cause])
    with pytest.raises(td.FileFormatError, match=rf"bad\.gguf.*{cause}"):
        nn.state.gguf_load(path)


def test_every_truncation_is_refused(tmp_path):
    tensors = {"b": np.ones(8, np.float32), "w": ("q4_k", random_blocks("q4_k", 2, 256))}
    whole = write(tmp_path / "m.gguf", tensors, lambda writer: writer.add_array("tokens", ["a", "bc"])).read_bytes()
    for size in range(len(whole)):
        (path := tmp_path / f"{size}.gguf").write_bytes(whole[:size])
        with pytest.raises(td.FileFormatError, match="truncated" if size >= 4 else "not a GGUF file"):
            nn.state.gguf_load(path)


def test_rows_are_read_in_the_order_that_is_asked_for(tmp_path, on_ref):
    floats, blocks = rng.normal(size=(32, 4)).astype(np.float16), random_blocks("q4_0", 32, 64)
    stored = {"floats": floats, "blocks": ("q4_0", blocks), "vector": ("q4_0", blocks[0])}
    file, order = nn.state.GGUFFile(write(tmp_path / "m.gguf", stored)), rng.permutation(32)
    assert file.shapes == {"floats": (32, 4), "blocks": (32, 64), "vector": (64,)}
    tensors = file.tensors({"floats": order, "blocks": order})
    np.testing.assert_array_equal(tensors["floats"].numpy(), floats[order], strict=True)
    np.testing.assert_array_equal(tensors["blocks"].quantized.data(), blocks[order], strict=True)
    np.testing.assert_array_equal(file.tensor("floats").numpy(), floats, strict=True)
    for name, wrong in {"floats": order[1:], "blocks": order // 2, "vector": np.arange(64), "absent": order}.items():
        with pytest.raises(td.ArgumentError, match=f"each row of a tensor once, and does not for '{name}'"):
            file.tensors({name: wrong})
    with pytest.raises(td.ArgumentError, match="has no tensor 'absent'"):
        file.tensor("absent")
