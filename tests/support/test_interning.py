import weakref
from dataclasses import dataclass, replace

from treadle.support.interning import RECENT_INSTANCES, Interned, InternedDataclass


class Link(metaclass=Interned):
    def __init__(self, before):
        self.before = before


@dataclass(frozen=True, eq=False)
class Point(metaclass=InternedDataclass):
    x: int
    y: int = 0


def test_an_instance_stays_the_only_one_while_it_is_held_and_is_freed_afterwards():
    held, first = Link("held"), Link("first")
    last, first = Link(Link(Link(first))), weakref.ref(first)
    del last
    for number in range(100 * RECENT_INSTANCES):
        Link(number)
        if first() is None:
            break
    assert first() is None
    assert Link("held") is held


def test_keywords_and_defaults_give_the_same_instance():
    assert Point(1) is Point(1, 0) is Point(y=0, x=1) is replace(Point(1, 2), y=0) is not Point(1, 2)
