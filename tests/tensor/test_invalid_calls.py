"""Calls that PyTorch refuses are refused too, with an error of the same built-in class."""

import pytest
import torch
import torch.nn.functional as F

from treadle import Context, Tensor, TreadleError

SAME = [
    "x.reshape(5, -1)", "x.reshape(-1, -1)", "x.expand(2, 5)", "x.permute(0, 0)", "x.transpose(0, 2)", "x.sum(2)",
    "x.unsqueeze(4)", "x.flatten(1, 0)", "x.split([1, 1])", "x.chunk(0)", "x.unfold(1, 9, 1)", "x @ x", "x + v[:2]",
    "x.softmax(3)", "x.cumsum(2)", "x[:0].max()", "x[:0].argmax()", "x.repeat(2)", "v.tril()", "x[3]", "x[i + 9]",
    "x.gather(1, i)", "x.masked_fill(x, 1)", "x & x", "x.diagonal(0, 1, 1)",
    "x.sort(2)", "x.argsort(-3)", "x.topk(5)", "x.topk(-1)", "x.topk(1, 2)", "x.cummax(2)", "x.cummin(-3)",
    "x.logcumsumexp(2)", "x.scatter(2, j, x)", "x.scatter(0, i, x)", "x.scatter(0, x, x)", "x.scatter(0, j, x[:1])",
    "x[:2].scatter(1, j, x)", "j.scatter(0, j, x)", "x.scatter(0, j, 1.0, reduce='max')",
    "x.scatter_reduce(0, j, x, 'add')", "x.masked_select(x)", "x.masked_select(i > 0)", "x.multinomial(0)",
    "x.multinomial(5)", "x[None].multinomial(1)", "x[:, :0].multinomial(1)", "T.randperm(-1)",
    "x.bincount()", "v.bincount()", "j.bincount()", "(i - 9).bincount()", "i.bincount(x)", "i.bincount(minlength=-1)",
    "T.einsum('ij,jk', x, x)", "T.einsum('i', x)", "T.einsum('ijk', x)", "T.einsum('ii', x)", "T.einsum('ij->k', x)",
    "T.einsum('ij->ii', x)", "T.einsum('ij,j', x)", "T.einsum('i1', x)", "T.einsum('......', x)",
    "T.einsum('...ijk', x)",
]  # fmt: skip
DIFFERENT = [
    ("x.searchsorted(v)", "torch.searchsorted(x, v)"),
    ("x.searchsorted(x[:1])", "torch.searchsorted(x, x[:1])"),
    ("v[0].searchsorted(v)", "torch.searchsorted(v[0], v)"),
    ("v.qr()", "torch.linalg.qr(v)"),
    ("v.svd()", "torch.linalg.svd(v)"),
    ("x.qr('thin')", "torch.linalg.qr(x, 'thin')"),
    ("x.normalize(dim=2)", "F.normalize(x, dim=2)"),
    ("x[None].interpolate((0,))", "F.interpolate(x[None], (0,), mode='linear')"),
    ("x[None].interpolate((2,), 'cubic')", "F.interpolate(x[None], (2,), mode='cubic')"),
    ("x[None].interpolate((2,), 'nearest', True)", "F.interpolate(x[None], (2,), align_corners=True)"),
    ("x.cross_entropy(i[:2])", "F.cross_entropy(x, i[:2])"),
    ("x.cross_entropy(i + 4)", "F.cross_entropy(x, i + 4)"),
    ("x.cross_entropy(i - 1)", "F.cross_entropy(x, i - 1)"),
    ("x.cross_entropy(i.float())", "F.cross_entropy(x, i.float())"),
    ("x.cross_entropy(j)", "F.cross_entropy(x, j)"),
    ("x.cross_entropy(i, 'most')", "F.cross_entropy(x, i, reduction='most')"),
    ("x.cross_entropy(i, label_smoothing=2)", "F.cross_entropy(x, i, label_smoothing=2)"),
    ("x.sparse_categorical_crossentropy(i - 2)", "F.cross_entropy(x, i - 2, ignore_index=-1)"),
    ("x.nll_loss(i + 4)", "F.nll_loss(x, i + 4)"),
    ("x.nll_loss(i, v[:3])", "F.nll_loss(x, i, v[:3])"),
    ("x.binary_crossentropy(v)", "F.binary_cross_entropy(x, v)"),
    ("x.binary_crossentropy_logits(x[:, :1])", "F.binary_cross_entropy_with_logits(x, x[:, :1])"),
    ("x.batchnorm(None, None, v[:3], v)", "F.batch_norm(x, v[:3], v)"),
    ("image.conv2d(w[:, :1])", "F.conv2d(image, w[:, :1])"),
    ("image.conv2d(w, v)", "F.conv2d(image, w, v)"),
    ("image.conv2d(w, groups=3)", "F.conv2d(image, w, groups=3)"),
    ("image.conv2d(w, stride=0)", "F.conv2d(image, w, stride=0)"),
    ("image.conv2d(w, dilation=3)", "F.conv2d(image, w, dilation=3)"),
    ("image.conv_transpose2d(w[:1])", "F.conv_transpose2d(image, w[:1])"),
    ("image.conv_transpose2d(w, output_padding=1)", "F.conv_transpose2d(image, w, output_padding=1)"),
    ("image.max_pool2d((6, 6))", "F.max_pool2d(image, 6)"),
    ("image.max_pool2d((2, 2), padding=2)", "F.max_pool2d(image, 2, padding=2)"),
    ("image.avg_pool2d((0, 2))", "F.avg_pool2d(image, (0, 2))"),
]


def _names(library):
    shapes = {"x": (3, 4), "v": (4,), "image": (1, 2, 5, 5), "w": (2, 2, 3, 3)}
    names = {name: library.ones(shape) for name, shape in shapes.items()}
    return names | {"i": library.zeros(3).long(), "j": library.zeros(3, 4).long(), "T": library, "F": F, "torch": torch}


@pytest.mark.parametrize("ours, theirs", [*((call, call) for call in SAME), *DIFFERENT])
def test_raises_where_pytorch_does(ours, theirs):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as expected:
        eval(theirs, _names(torch))
    with Context(DEV="REF"), pytest.raises(TreadleError) as raised:
        result = eval(ours, _names(Tensor))
        assert expected.type is IndexError, "only an index in a tensor may be checked as late as the read"
        result.numpy()
    assert isinstance(raised.value, RuntimeError if expected.type is NotImplementedError else expected.type)


@pytest.mark.parametrize(
    "formula, sizes",
    [
        ("a b", {}), ("a b -> a", {}), ("a a -> a a", {}), ("a -> a", {}), ("a b c -> a b c", {}),
        ("a (b c) -> a b c", {}), ("a (b c) -> a b c", {"b": 3}), ("a b -> b a", {"a": 4}), ("a b -> b a", {"c": 1}),
        ("a ((b) c) -> a b c", {"b": 2}), ("a (b -> a b", {}), ("1 b -> b", {}), ("a (...) -> a ...", {}),
    ],
)  # fmt: skip
def test_rearrange_refuses_a_formula_that_does_not_fit(formula, sizes):
    with pytest.raises(TreadleError, match="rearrange"):
        Tensor.ones(3, 4).rearrange(formula, **sizes)
