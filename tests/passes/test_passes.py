"""Passes as text in, text out."""

import pytest

from treadle.analysis.policy import Policy
from treadle.ir.dtype import dtypes
from treadle.ir.loop import closed_loop, loop_index
from treadle.ir.node import graph_text, parameter, verify_graph
from treadle.ir.ops import Op, Span
from treadle.passes.hoist import hoist_from_loops
from treadle.passes.multiply_adds import contract_multiply_adds
from treadle.passes.pack import pack_factors, packed_inputs
from treadle.passes.reductions import split_reductions
from treadle.passes.writes import isolate_writes
from treadle.targets.target import target_for

AVX2 = target_for("avx2", 2)
POLICY = Policy(AVX2, pcontig=1)


def inputs(*shapes):
    return [parameter(shape, dtypes.float32, "CPU", number) for number, shape in enumerate(shapes)]


def lines(outputs):
    verify_graph(outputs)
    return graph_text(outputs).splitlines()


def product(rows):
    x, weight = inputs((rows, 64, 1), (1, 64, 32))
    factors = [each.expand((rows, 64, 32)) for each in (x, weight)]
    return (factors[0] * factors[1]).reduce(Op.ADD, [1]), factors


def test_a_steady_factor_is_read_from_panels():
    total, (_, weight) = product(rows=4)
    packed, copies = pack_factors([total], {weight}, AVX2)
    assert lines(packed) == [
        "%0: float32[4, 64, 1] = parameter(0)",
        "%1: float32[4, 64, 32] = expand(%0)",
        "%2: float32[1, 64, 32] = parameter(1)",
        "%3: float32[1, 64, 4, 8] = reshape(%2)",
        "%4: float32[1, 4, 64, 8] = permute(%3, (0, 2, 1, 3))",
        "%5: float32[1, 4, 64, 8] = contiguous(%4)",
        "%6: float32[1, 64, 4, 8] = permute(%5, (0, 2, 1, 3))",
        "%7: float32[1, 64, 32] = reshape(%6)",
        "%8: float32[64, 32, 1] = permute(%7, (1, 2, 0))",
        "%9: float32[1, 64, 32] = reshape(%8)",
        "%10: float32[4, 64, 32] = expand(%9)",
        "%11: float32[4, 64, 32] = mul(%1, %10)",
        "%12: float32[4, 1, 32] = reduce(%11, Reduction(combine=ADD, axes=(1,), pooled=()))",
        "return %12",
    ]
    assert lines(copies)[:-1] == [
        "%0: float32[1, 64, 32] = parameter(1)",
        "%1: float32[1, 64, 4, 8] = reshape(%0)",
        "%2: float32[1, 4, 64, 8] = permute(%1, (0, 2, 1, 3))",
        "%3: float32[1, 4, 64, 8] = contiguous(%2)",
    ]


@pytest.mark.parametrize(("rows", "steady", "copies"), [(32, [1], 1), (16, [1], 0), (32, [], 0), (32, [0, 1], 0)])
def test_an_input_is_packed_only_for_a_large_product_with_a_changing_factor(rows, steady, copies):
    total, _ = product(rows)
    packed, found = packed_inputs([total], steady, AVX2)
    assert len(found) == copies and (packed == [total]) == (copies == 0)


def test_invariant_work_leaves_a_loop():
    (start, scale), (carry, inner) = inputs((8,), (8,)), inputs((8,), (8,))
    loop = closed_loop(5, loop_index(5), {carry: start}, {inner: scale}, [carry * inner.apply(Op.EXP)])
    (hoisted,) = hoist_from_loops(loop, AVX2)
    (call,) = hoisted.sources
    assert lines(call.sources) == [
        "%0: float32[8] = parameter(0)",
        "%1: float32[8] = parameter(1)",
        "%2: float32[8] = exp(%1)",
        "return %0, %2",
    ]
    assert lines(call.arg.body.graph.rebuild()) == [
        "%0: float32[8] = parameter(0)",
        "%1: float32[8] = parameter(1)",
        "%2: float32[8] = mul(%0, %1)",
        "return %2",
    ]


def test_a_long_sum_becomes_a_partial_and_a_final_one():
    (x,) = inputs((1 << 18,))
    assert [line.partition("(")[0] for line in lines(split_reductions([x.reduce(Op.ADD, [0])], POLICY))] == [
        "%0: float32[262144] = parameter",
        "%1: float32[262144] = slice",
        "%2: float32[64, 4096] = reshape",
        "%3: float32[64, 1] = reduce",
        "%4: float32[64, 1] = contiguous",
        "%5: float32[1, 1] = reduce",
        "%6: float32[1] = reshape",
        "return %6",
    ]


def test_values_are_stored_first_only_if_they_read_other_elements_of_the_base():
    (x,) = inputs((8,))
    shifted, same = (x.apply(Op.UPDATE, -x.slice(0, Span(start, 7)), arg=(Span(0, 7),)) for start in (1, 0))
    assert lines(isolate_writes([shifted], POLICY)) == [
        "%0: float32[8] = parameter(0)",
        "%1: float32[7] = slice(%0, (Span(start=1, size=7, step=1),))",
        "%2: float32[7] = neg(%1)",
        "%3: float32[7] = contiguous(%2)",
        "%4: float32[8] = update(%0, %3, (Span(start=0, size=7, step=1),))",
        "return %4",
    ]
    assert lines(isolate_writes([same], POLICY)) == lines([same])


def test_only_a_product_with_one_reader_becomes_an_fma():
    a, b = inputs((8,), (8,))
    shared = a * a
    assert lines(contract_multiply_adds([a * b + b, shared + b, shared])) == [
        "%0: float32[8] = parameter(0)",
        "%1: float32[8] = parameter(1)",
        "%2: float32[8] = fma(%0, %1, %1)",
        "%3: float32[8] = mul(%0, %0)",
        "%4: float32[8] = add(%3, %1)",
        "return %2, %4, %3",
    ]
