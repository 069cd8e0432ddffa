"""Walking a directed acyclic graph without recursion."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable from `roots`, once each, with children before their parents."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                if below := children(item):
                    path.append(item)
                    pending.append(iter(below))
                    break
                order.append(item)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order
