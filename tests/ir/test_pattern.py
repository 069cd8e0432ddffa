"""Pattern matching and rewriting."""

from treadle.ir.dtype import dtypes
from treadle.ir.node import Node, topological_order
from treadle.ir.ops import Op
from treadle.ir.pattern import Pattern, Rules

X, Y = (Node(Op.PARAMETER, (), number, (4,), dtypes.int32, "REF") for number in range(2))
rules = Rules()


@rules(Pattern(Op.NEG, Pattern(Op.NEG, "x")))
def cancel_negations(node, x):
    return x


@rules(Pattern(Op.SUB, "x", "y"))
def subtract_by_adding(node, x, y):
    return x.apply(Op.ADD, y.apply(Op.NEG))


@rules(Pattern(Op.MUL, "x", Pattern(Op.CONSTANT, name="factor")))
def drop_unit_factor(node, x, factor):
    return x if factor.arg.value == 1 else None


def matches(pattern, node):
    return list(pattern.matches(node, {}))


def test_only_commutative_ops_match_in_both_orders():
    pattern = Pattern([Op.ADD, Op.SUB], "a", "b")
    assert matches(pattern, X.apply(Op.ADD, Y)) == [{"a": X, "b": Y}, {"a": Y, "b": X}]
    assert matches(pattern, X.apply(Op.SUB, Y)) == [{"a": X, "b": Y}]
    assert matches(pattern, X.apply(Op.MUL, Y)) == []


def test_a_repeated_name_is_one_node_even_when_an_inner_match_must_be_retried():
    pattern = Pattern(Op.SUB, Pattern(Op.ADD, "a", "b"), "a")
    assert matches(pattern, X.apply(Op.ADD, Y).apply(Op.SUB, Y)) == [{"a": Y, "b": X}]
    assert matches(pattern, X.apply(Op.ADD, X).apply(Op.SUB, Y)) == []


def test_rules_apply_to_what_rules_make():
    (result,) = rules.rewrite([X.apply(Op.SUB, Y.apply(Op.NEG))])
    assert (result.op, result.sources) == (Op.ADD, (X, Y))


def test_a_rule_that_declines_gets_the_other_order_and_otherwise_changes_nothing():
    two = X.filled(2)
    kept = X.apply(Op.MUL, two)
    assert rules.rewrite([X.filled(1).apply(Op.MUL, two), kept]) == [two, kept]


def test_equal_nodes_merge_and_unequal_ones_do_not():
    first, second, third = Rules().rewrite([X.apply(Op.MAX, X.filled(value)) for value in (3, 3, 4)])
    assert first is second is not third


def test_deep_and_shared_graphs_take_no_recursion_and_one_visit_a_node():
    node = X
    for _ in range(3000):
        node = node.apply(Op.ADD, node.apply(Op.NEG).apply(Op.NEG))
    assert len(topological_order(rules.rewrite([node]))) == 3001
