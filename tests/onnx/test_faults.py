"""Files and inputs that are wrong get a message that names the cause."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import model_of, normal

import treadle as td
from treadle.onnx import UnsupportedError

SUM = "g (float[n, 3] x, int64[n, 3] i) => (float[n, 3] y) { f = Cast<to = 1>(i)  s = Add(x, f)  y = Mul(s, w) }"
FEED = {"x": normal(2, 3), "i": np.ones((2, 3), np.int64)}


def test_one_error_lists_all_that_is_unsupported():
    text = """g (string[2] s, float[2] x, bool c, seq(float[2]) many) => (float[2] y) {
        a = StringNormalizer(s)
        b = my.Special(x)
        d = Cast<to = 17>(x)
        e = Pad<mode = "spiral">(x, x)
        y = If(c) <then_branch = t () => (float[2] p) { p = ImageDecoder(x) },
                   else_branch = f () => (float[2] q) { q = Relu<leak = 1>(x) }>
    }"""
    with pytest.raises(UnsupportedError) as raised:
        td.onnx.load(model_of(text, domains=', "my" : 1', z=np.ones(2, np.complex64)))
    types, operators = ["string", "sequence", "float8e4m3fn", "complex64"], ["StringNormalizer", "my.Special"]
    for part in (*types, *operators, "ImageDecoder", "'spiral' in Pad", "leak in Relu"):
        assert part in str(raised.value)


@pytest.mark.parametrize(("opset", "message"), [(6, "Add before opset 7"), (999, "opset 999")])
def test_opsets_out_of_range_are_refused(opset, message):
    with pytest.raises(UnsupportedError, match=message):
        td.onnx.load(model_of(SUM, opset, w=normal(3)))


def test_every_truncation_and_other_files_are_refused(tmp_path):
    whole, path = model_of(SUM, w=normal(3)).SerializeToString(), tmp_path / "model.onnx"
    for content in [*(whole[:length] for length in range(len(whole))), b"PK\x03\x04" * 9, b"version https://git-lfs"]:
        path.write_bytes(content)
        with pytest.raises(td.FileFormatError, match=r"model\.onnx is not an ONNX model"):
            td.onnx.load(path)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(t)  t = Relu(x)", "reads 't' before"),
        ("y = Relu(x, x)", "Relu node 'y' cannot have 2 inputs"),
        ("y = Concat(x)", "lacks the attribute axis"),
        ("y = Concat<axis = 0.5>(x)", "axis to be int"),
    ],
)
def test_a_malformed_graph_is_refused(nodes, message):
    with pytest.raises(td.FileFormatError, match=message):
        td.onnx.load(model_of(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_a_function_may_not_call_itself():
    text = """g (float[4] x) => (float[4] y) { y = my.F(x) }
        <domain: "my", opset_import: ["my" : 1]> F (x) => (y) { y = my.F(x) }"""
    with pytest.raises(td.FileFormatError, match="F calls itself"):
        td.onnx.load(model_of(text, domains=', "my" : 1'))


def test_a_damaged_tensor_is_named():
    source = model_of(SUM, w=normal(3))
    source.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(td.FileFormatError, match="'w' is damaged"):
        td.onnx.load(source)


LOOKUP = "g (int64[2] i) => (float[2] y) { k = Gather(table, i)  y = Gather(w, k) }"


def test_large_tensors_outlive_their_file(tmp_path):
    path, table = tmp_path / "model.onnx", np.arange(2000)[::-1]
    onnx.save(model_of(LOOKUP, table=table, w=normal(2000)), path)
    model = td.onnx.load(path)
    assert str(path) not in Path("/proc/self/maps").read_text()
    path.write_bytes(b"")
    np.testing.assert_array_equal(model({"i": [0, 7]})["y"].numpy(), normal(2000)[table[[0, 7]]])


def test_a_large_tensor_that_is_damaged_is_named(tmp_path):
    path, source = tmp_path / "model.onnx", model_of(LOOKUP, table=np.arange(2000), w=normal(2000))
    source.graph.initializer[1].raw_data = bytes(7999)
    onnx.save(source, path)
    with pytest.raises(td.FileFormatError, match="'w' is damaged"):
        td.onnx.load(path)


@pytest.mark.parametrize(
    ("feed", "error", "message"),
    [
        ({"x": FEED["x"]}, td.ArgumentError, r"x: float32\[n, 3\], i: int64\[n, 3\], but 'i' is missing"),
        (FEED | {"X": 1}, td.ArgumentError, "'X' is not one of them"),
        (FEED | {"x": normal(2, 4)}, td.ShapeError, r"'x' must be float32\[n, 3\], got shape \(2, 4\)"),
        (FEED | {"x": normal(3)}, td.ShapeError, r"got shape \(3,\)"),
        (FEED | {"x": normal(4, 3)}, td.ShapeError, "n is 4 in input 'x', but 2 in 'i'. Add node 's'"),
        (FEED | {"x": np.ones((2, 3))}, td.DTypeError, "'x' must be float32, got float64"),
        (FEED | {"i": [[0.5] * 3] * 2}, td.DTypeError, "'i' must be int64, got float64"),
        (FEED | {"i": "text"}, td.DTypeError, "input 'i'"),
        (FEED["x"], td.DTypeError, r"a dict with the keys \['x', 'i'\]"),
    ],
)
def test_bad_inputs(feed, error, message):
    with pytest.raises(error, match=message):
        td.onnx.load(model_of(SUM, w=normal(3)))(feed)


def test_lists_and_narrower_types_are_taken():
    model = td.onnx.load(model_of(SUM, w=np.float32([1, 2, 3])), "REF")
    assert model({"x": [[1, 2, 3]], "i": td.Tensor([[1, 1, 1]])})["y"].tolist() == [[2, 6, 12]]


def saved(folder, location=None):
    """A model whose weight is in `weights.bin`, though it may claim another `location`."""
    folder.mkdir()
    path, source = folder / "model.onnx", model_of(SUM, w=normal(3))
    onnx.save(source, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    if location:
        source.graph.initializer[0].external_data[0].value = location
        path.write_bytes(source.SerializeToString())
    return path


def cached(cache, shared, location=None):
    """The model, as huggingface_hub lays it out. The blobs of the files in `shared` are links to the shared store."""
    repository, store = cache / "models--some--name", cache / "blobs"
    snapshot = repository / "snapshots" / "main" / "onnx"
    snapshot.mkdir(parents=True)
    store.mkdir()
    (store / ".huggingface-shared-blobs").write_text("1\n")
    path = saved(repository / "blobs", location)
    for number, name in enumerate(["model.onnx", "weights.bin"]):
        blob = path.with_name(name).rename(path.with_name(f"hash{number}"))
        (snapshot / name).symlink_to(f"../../../blobs/{blob.name}")
        if name in shared:
            (store / f"0{number}").mkdir()
            blob.rename(store / f"0{number}" / blob.name)
            blob.symlink_to(f"../../blobs/0{number}/{blob.name}")
    return snapshot / "model.onnx"


def test_external_data_is_read(tmp_path):
    np.testing.assert_array_equal(td.onnx.load(saved(tmp_path / "model")).weights["w"].numpy(), normal(3))


@pytest.mark.parametrize("shared", [[], ["model.onnx"], ["weights.bin"], ["model.onnx", "weights.bin"]])
def test_external_data_is_read_through_a_hub_cache(tmp_path, shared):
    np.testing.assert_array_equal(td.onnx.load(cached(tmp_path, shared)).weights["w"].numpy(), normal(3))


@pytest.mark.parametrize("location", ["../../../../blobs/01/hash1", "{cache}/blobs/01/hash1", "link.bin"])
def test_a_hub_cache_opens_no_other_way_out(tmp_path, location):
    path = cached(tmp_path, ["model.onnx", "weights.bin"], location.format(cache=tmp_path))
    (tmp_path / "other.bin").write_bytes(bytes(12))
    path.with_name("link.bin").symlink_to("../../../blobs/hash2")
    (path.parents[3] / "blobs" / "hash2").symlink_to(tmp_path / "other.bin")
    with pytest.raises(td.FileFormatError, match="outside the model's folder"):
        td.onnx.load(path)


@pytest.mark.parametrize("location", ["../other.bin", "a/../../other.bin", "{folder}/other.bin", "link.bin"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    (tmp_path / "other.bin").write_bytes(bytes(12))
    path = saved(tmp_path / "model", location.format(folder=tmp_path))
    path.with_name("link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(td.FileFormatError, match="outside the model's folder"):
        td.onnx.load(path)


def test_external_data_that_is_short_absent_or_placeless(tmp_path):
    path = saved(tmp_path / "model")
    with pytest.raises(td.FileFormatError, match="by its path"):
        td.onnx.load(onnx.load(path, load_external_data=False))
    path.with_name("weights.bin").write_bytes(bytes(11))
    with pytest.raises(td.FileFormatError, match=r"weights\.bin is truncated"):
        td.onnx.load(path)
    path.with_name("weights.bin").unlink()
    with pytest.raises(td.FileFormatError, match=r"the folder /.* lacks"):
        td.onnx.load(path)
