"""A fault raises at the line that makes it, as the built-in error that PyTorch raises, and names its cause."""

import re

import pytest

from treadle import Context, Tensor, TreadleError

FAULTS = [
    (lambda x: x @ x, RuntimeError, "matmul needs the inner sizes to match, got (2, 3) @ (2, 3)"),
    (lambda x: x + x.T, RuntimeError, "add needs shapes that broadcast, got (2, 3) and (3, 2)"),
    (lambda x: x.reshape(4, -1), RuntimeError, "reshape needs the same number of elements, got (2, 3) to (4, -1)"),
    (lambda x: x.reshape(-1, -1), RuntimeError, "reshape cannot infer the -1"),
    (lambda x: x.expand(4, 3), RuntimeError, "expand cannot broadcast shape (2, 3) to (4, 3)"),
    (lambda x: x.permute(0, 0), RuntimeError, "permute needs distinct axes"),
    (lambda x: x.cat(x.T), RuntimeError, "cat needs equal shapes except along axis 0, got (2, 3) and (3, 2)"),
    (lambda x: x.cat(x, 1), TypeError, "with the axis as dim="),
    (lambda x: x.split([1, 2]), RuntimeError, "split needs sizes that add up to axis 0 of shape (2, 3), got (1, 2)"),
    (lambda x: x.pad((3, 0), "reflect"), RuntimeError, "pad in reflect mode cannot add (3, 0) to a size of 3"),
    (lambda x: x.sum(2), IndexError, "sum needs an axis from -2 to 1, got 2"),
    (lambda x: x[:0].max(), RuntimeError, "max needs elements along axes (0, 1), got shape (0, 3)"),
    (lambda x: x.item(), RuntimeError, "one element can be read as a number, got shape (2, 3)"),
    (lambda x: bool(x), RuntimeError, "got shape (2, 3)"),
    (lambda x: x[2], IndexError, "index 2 is out of range for an axis of size 2"),
    (lambda x: x[x], IndexError, "an index tensor must hold integers or bools, got float32"),
    (lambda x: x[1.0], IndexError, "got 1.0"),
    (lambda x: x[::0], ValueError, "a slice needs a constant step that is not 0"),
    (lambda x: x[[True]], IndexError, "a mask of shape (1,) cannot index axes of sizes (2,)"),
    (lambda x: x.assign(x.T), RuntimeError, "assign cannot broadcast shape (3, 2) to (2, 3)"),
    (lambda x: x.int().assign(x), RuntimeError, "assign cannot write float32 values to a int32 tensor"),
    (lambda x: x & x, RuntimeError, "bitwise_and needs integers or bools, got float32 and float32"),
    (lambda x: -x.bool(), RuntimeError, "neg needs numbers, got bool"),
    (lambda x: x + "1", TypeError, "add needs a tensor, an array or a number, got str"),
    (lambda x: x.cast("float33"), TypeError, "unsupported dtype 'float33'"),
    (lambda x: x.bitcast("int8"), RuntimeError, "bitcast needs two number types of one width, got float32 to int8"),
    (lambda x: x.to("GPU0"), RuntimeError, "unknown device 'GPU0'"),
    (lambda x: x.to("CPU") * x.to("REF"), RuntimeError, "mul needs tensors on one device, got CPU and REF"),
    (lambda x: x.gelu("fast"), RuntimeError, "gelu needs approximate to be 'tanh' or 'none', got 'fast'"),
    (lambda x: Tensor.realize([x, x]), TypeError, "realize needs tensors as separate arguments"),
    (lambda _: Tensor([[1], [2, 3]]), ValueError, "nested lists of equal lengths"),
    (lambda _: Tensor([2**31]), RuntimeError, "the data does not fit int32"),
    (lambda _: Tensor("text"), TypeError, "got 'text'"),
    (lambda _: Tensor.zeros(2, -1), RuntimeError, "zeros needs sizes of 0 or more, got (2, -1)"),
    (lambda _: Tensor.zeros(2.5), TypeError, "zeros needs an integer, got 2.5"),
    (lambda _: Tensor.full(2, 300, "uint8"), RuntimeError, "full needs a value that uint8 holds (0 to 255), got 300"),
    (lambda _: Tensor.rand(2, dtype="int32"), RuntimeError, "rand needs a float dtype, got int32"),
    (lambda _: Context(DEBUGG=1), ValueError, "unknown setting DEBUGG. Did you mean DEBUG?"),
    (lambda _: setattr(Tensor, "training", True), ValueError, "Use `with Tensor.train():`"),
]


@pytest.mark.parametrize(("action", "error", "message"), FAULTS, ids=[message[:40] for *_, message in FAULTS])
def test_fault_is_named(action, error, message):
    x = Tensor([[1.0, 2, 3], [4, 5, 6]])
    with pytest.raises(error, match=re.escape(message)) as caught:
        action(x)
    assert isinstance(caught.value, TreadleError)
    assert x.tolist() == [[1, 2, 3], [4, 5, 6]]
