"""Inputs as users have them give what clean ones give, and those past a limit are refused."""

import codecs
import functools
import json

import numpy as np
import pytest
import tiny_models
from tensor.oracle import assert_same, normal

import treadle as td
from treadle import AxisType, Opt, OptOps, Tensor, models, nn
from treadle.nn.state import safe_load, safe_save

VALUES = normal(4, 6)
LAYOUTS = {
    "transposed": lambda array: array.T.copy().T,
    "negative strides": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
    "unaligned": lambda array: np.frombuffer(bytearray(b"x" + array.tobytes()), array.dtype, -1, 1).reshape(4, 6),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_serves_as_data_operand_and_index(layout):
    array, rows = LAYOUTS[layout](VALUES), np.arange(24).reshape(4, 6) % 4
    for tensor in [Tensor(array), Tensor(list(array)), *([td.from_dlpack(array)] if array.dtype.isnative else [])]:
        tensor += array
        assert_same(tensor, 2 * VALUES)
        assert_same(tensor[LAYOUTS[layout](rows)], 2 * VALUES[rows])
    np.testing.assert_array_equal(array, VALUES)


CALLS = {
    "operand": lambda x, n: x * n(3) + n(1),
    "shape": lambda x, n: x.reshape(n(3), n(8))[n(1), n(2) :],
    "axis": lambda x, n: x.cumsum(n(1)).roll(n(1), n(0)),
    "creation": lambda x, n: Tensor.arange(n(1), n(7)) + Tensor.full((n(4), n(1)), n(2)),
    "argnums": lambda x, n: td.grad(lambda a, b: (a * b * b).sum(), n(1))(x, x),
    "variable": lambda x, n: x[td.Variable("row", n(0), n(3)).bind(n(2))],
    "loop": lambda x, n: td.loop(n(3), lambda i: x[i]),
    "opt": lambda x, n: (x + 1).contiguous(opts=[Opt(OptOps.SPLIT, n(0), (n(4), AxisType.VECTOR))]),
}


@pytest.mark.parametrize("call", CALLS)
def test_numpy_scalars_serve_as_python_numbers(call):
    expected = CALLS[call](Tensor(VALUES), int)
    for kind in (np.int64, np.uint8):
        result = CALLS[call](Tensor(VALUES), kind)
        assert result.dtype is expected.dtype
        assert_same(result, expected.numpy())


def test_an_array_serves_as_a_shape_or_as_axes():
    order = np.argsort([1, 0])
    assert_same(Tensor(VALUES).reshape(np.array([3, 8])).permute(order), VALUES.reshape(3, 8).T)
    assert Tensor.ones(np.array([2, 3])).sum(order).item() == 6


SIZED = {
    "conv": lambda x, s: nn.Conv2d(1, 2, s((2, 3)), s((1, 2)), s((1, 0)), s((2, 1)))(x),
    "transposed": lambda x, s: nn.ConvTranspose2d(1, 2, s((2, 3)), s((1, 2)), s((1, 0)), s((0, 1)))(x),
    "conv2d": lambda x, s: x.conv2d(x[..., :2, :2], stride=s((1, 2)), padding=s((1, 0, 2, 1))),
    "pool": lambda x, s: x.max_pool2d(s((2, 3)), s((1, 2)), padding=s((1, 0))),
    "norm": lambda x, s: nn.LayerNorm(s((4, 6)))(x),
    "pad": lambda x, s: x[0, 0].pad(s(((1, 0), (2, 3)))),
    "split": lambda x, s: x.split(s((2, 4)), -1)[1],
    "betas": lambda x, s: Tensor(nn.optim.Adam([x], betas=s((0.5, 0.75))).betas),
}


@pytest.mark.parametrize("call", SIZED)
@td.Context(DEV="REF")
def test_an_array_serves_as_a_tuple(call):
    def result(kind):
        Tensor.manual_seed(0)
        return SIZED[call](Tensor(VALUES[None, None]), kind)

    assert_same(result(np.array), result(tuple).numpy())


def test_arrays_in_a_list_are_checked_for_range_as_numbers_are():
    rows = [np.array([1, 2**40])]
    with pytest.raises(td.ArgumentError, match="does not fit int32"):
        Tensor(rows)
    assert Tensor(rows, dtype="int64").tolist() == [[1, 2**40]]


def test_device_names_may_be_in_lower_case():
    with td.Context(DEV="ref"):
        tensor = Tensor([1, 2])
    assert (tensor.device, tensor.to("cpu:1").device) == ("REF", "CPU:1")
    assert tensor.to("cpu").shard(("cpu", "cpu:1"), 0).device == ("CPU", "CPU:1")


def test_saving_over_a_loaded_file_whose_path_has_spaces_and_accents(tmp_path):
    path = tmp_path / "mes modèles" / "poids d'été.safetensors"
    path.parent.mkdir()
    safe_save({"w": Tensor(VALUES)}, path)
    loaded = safe_load(str(path))["w"]
    pending = loaded + 1
    safe_save({"first": Tensor([7.0]), "w": loaded * 2}, path)
    assert_same(pending, VALUES + 1)
    assert_same(safe_load(path)["w"], VALUES * 2)


def test_a_models_text_files_may_have_byte_order_marks(tmp_path):
    folder = tmp_path / "mon modèle"
    tiny_models.save_model(folder)

    def reading():
        model = models.load(folder)
        return model.tokenizer.encode_chat([{"role": "user", "content": "é"}]), model.stop_tokens

    clean = reading()
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert reading() == clean


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 1.0)


def test_rank_and_nesting_stop_at_64():
    assert (Tensor(nested(64)) + Tensor.ones(*[1] * 64)).numpy().ndim == 64
    itself = []
    itself += [itself, itself]
    for data in (nested(65), nested(100_000), itself):
        with pytest.raises(td.ShapeError, match="at most 64 deep"):
            Tensor(data)
    for make in (Tensor.zeros, Tensor(1).reshape, Tensor(1).expand):
        with pytest.raises(td.ShapeError, match="65 axes; the limit is 64"):
            make([1] * 65)


def with_length(header, length=None):
    return (length or len(header)).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (with_length(b"{}", 100_000_001), "header too large"),
        (with_length(b'{"w":' + b"[" * 100_000), "not a safetensors file"),
        (
            with_length(json.dumps({"w": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}}).encode()),
            "trunc",
        ),
        (
            with_length(json.dumps({"w": {"dtype": "U8", "shape": [0] * 65, "data_offsets": [0, 0]}}).encode()),
            "65 axes",
        ),
    ],
    ids=["length", "nesting", "size", "rank"],
)
def test_a_header_past_a_limit_is_refused(tmp_path, content, reason):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(td.FileFormatError, match=reason):
        safe_load(tmp_path / "file")


def test_saving_onto_a_folder_names_it(tmp_path):
    with pytest.raises(IsADirectoryError, match=f"{tmp_path.name}: it is a folder"):
        td.nn.state.safe_save({"x": Tensor([1.0])}, tmp_path)


def test_padding_by_name_points_to_the_layer():
    with pytest.raises(td.ArgumentError, match=r"padding as sizes, got 'same'. Only nn.Conv2d"):
        Tensor.ones(1, 1, 3, 3).conv2d(Tensor.ones(1, 1, 3, 3), padding="same")


def test_there_may_be_more_pieces_than_a_tensor_has_axes(on_ref):
    x = Tensor.arange(200)
    assert [len(x.unbind()), len(x.chunk(100)), len(x.split([2] * 100))] == [200, 100, 100]
    assert (x.unbind()[-1].item(), x.chunk(100)[70].tolist()) == (199, [140, 141])
