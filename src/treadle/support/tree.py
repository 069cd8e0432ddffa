"""Values nested in tuples, lists and dicts, taken apart into leaves and a hashable structure."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

Structure = Hashable
"""None for a leaf, and otherwise (type, keys or None, the structures of the items)."""


def flatten_tree(value: Any, leaves: list[Any]) -> Structure:
    """Appends the leaves of `value` to `leaves`, and gives its structure."""
    items: Iterable[Any]
    if isinstance(value, (tuple, list)):
        keys, items = None, value
    elif isinstance(value, dict):
        keys, items = tuple(value), value.values()
    else:
        leaves.append(value)
        return None
    parts = []
    for item in items:
        parts.append(flatten_tree(item, leaves))
    kind: type = type(value)
    return kind, keys, tuple(parts)


def unflatten_tree(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    items = [unflatten_tree(part, leaves) for part in parts]
    if keys is not None:
        rebuilt = kind()
        rebuilt.update(dict(zip(keys, items)))
        return rebuilt
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaf_paths(structure: Any, prefix: str) -> list[str]:
    """How the user would write each leaf, for messages."""
    if structure is None:
        return [prefix]
    _, keys, parts = structure
    paths = []
    for key, part in zip(keys or range(len(parts)), parts):
        paths += leaf_paths(part, f"{prefix}[{key!r}]")
    return paths


def matched_leaves(
    tree: Any, other: Any, path: str, error: Callable[[str], Exception]
) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf of `tree`, with its path and its item in `other`. There, None may stand for a whole nest of Nones."""
    if isinstance(tree, dict):
        keys, is_alike = list(tree), isinstance(other, dict) and other.keys() == tree.keys()
    elif isinstance(tree, tuple | list):
        keys, is_alike = [*range(len(tree))], isinstance(other, tuple | list) and len(other) == len(tree)
    else:
        yield path, tree, other
        return
    if other is not None and not is_alike:
        raise error(f"needs a nest of {leaf_paths(flatten_tree(tree, []), path)}, got {other!r:.80}.")
    for key in keys:
        yield from matched_leaves(tree[key], None if other is None else other[key], f"{path}[{key!r}]", error)


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` positional arguments of `function`, for messages."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return [*names[:count], *(f"args[{number}]" for number in range(len(names), count))]
