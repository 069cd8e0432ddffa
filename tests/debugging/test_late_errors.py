"""An error that is found after its line has ended still names that line."""

import pytest
from debugging.lines import marked, named

import treadle as td
from treadle import Opt, OptOps, Tensor


@pytest.mark.parametrize("device", ["CPU", "REF", "CL"])
@pytest.mark.parametrize("wrap", [lambda function: function, td.jit, td.jit(dynamic=True), td.vmap])
def test_a_bad_index_among_lookups_that_look_alike(device, wrap):
    table = Tensor([1.0, 2.0, 3.0], device)

    def look_up(rows, columns):
        first = table[rows]  # first
        return first + table[columns]  # second

    run, good, bad = wrap(look_up), Tensor([0, 1], device), Tensor([1, 3], device)
    for arguments, mark in (((bad, good), "first"), ((good, bad), "second")):
        with pytest.raises(IndexError, match="index 3 ") as raised:
            run(*arguments).numpy()
        assert named(raised) == marked(mark)


def test_equal_graphs_name_their_own_lines():
    table, rows = Tensor([1.0, 2.0]), Tensor([2])
    first = table[rows]  # first
    second = table[rows]  # second
    for result, mark in ((first, "first"), (second, "second")):
        with pytest.raises(IndexError) as raised:
            result.numpy()
        assert named(raised) == marked(mark)


def test_a_layer_names_the_line_that_called_it():
    logits = td.nn.Embedding(4, 3)(Tensor([1, 2]))
    loss = logits.cross_entropy(Tensor([0, 3]))  # loss
    with pytest.raises(IndexError) as raised:
        loss.item()
    assert named(raised) == marked("loss")


def test_a_singular_matrix():
    def inverses(x, y):
        good = td.linalg.inv(x)
        return good + td.linalg.inv(y)  # bad

    with pytest.raises(td.linalg.LinAlgError) as raised:
        td.jit(inverses)(Tensor.eye(2), Tensor.ones(2, 2))
    assert named(raised) == marked("bad")


def test_refused_opts():
    good = (Tensor.ones(8).contiguous() + 1).contiguous([])
    bad = (good * 2).contiguous([Opt(OptOps.SWAP, 5, 6)])  # bad
    with pytest.raises(td.KernelOptError) as raised:
        bad.numpy()
    assert named(raised) == marked("bad")


def test_a_trace_error_names_the_value_and_the_remedy():
    def branching(x):
        total = x.sum()  # total
        return x if total else -x

    with pytest.raises(td.TraceError, match=r"use where\(\)") as raised:
        td.jit(branching)(Tensor([1.0]))
    assert named(raised) == marked("total")

    kept = []
    td.loop(2, lambda i: kept.append(i * Tensor(2.0)))  # escaped
    with pytest.raises(td.TraceError, match="Return") as raised:
        kept[0].item()
    assert named(raised) == marked("escaped")

    def widening(carry, _):
        wider = carry.cat(carry)  # wider
        return wider, None

    with pytest.raises(td.TraceError, match="Give its start") as raised:
        td.scan(widening, Tensor([1.0]), length=2)
    assert named(raised) == marked("wider")


def test_a_negative_token_is_reported_as_negative():
    with pytest.raises(IndexError, match="index -1 "):
        td.nn.Embedding(5, 2)(Tensor([0, -1])).realize()
