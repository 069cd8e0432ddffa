"""The differences between two bodies of code, apart from names."""

import difflib
import itertools
import re

Code = list[tuple[str, str]]
"""The kind and the text of each kernel and each plan, in the order in which they were made."""

SHOWN_PAIRS, SHOWN_LINES = 2, 16

_LLVM_NAME = re.compile(r"(?<=%)[\w.]+|^[\w.]+(?=:$)|(?<=define i64 @)[\w.]+", re.MULTILINE)
"""A value, a label, or the function that a module defines."""
_CUDA_DECLARATION = re.compile(r"(?:\b(?:[fiu]\d+|bool)[*&>]*|, \d+>) (\w+)|__launch_bounds__\(\d+\) (\w+)")
"""A name after a scalar, pointer or `Pack` type, or the name of the kernel."""
_CALL = re.compile(r"^( *\w+) .*(?=\([^()]*\)$)", re.MULTILINE)
"""In a plan, the kind of a call and then the name of its kernel."""
_PLAN_SYMBOL = re.compile(r"\b(?!(?:input\d+|result\d+|scratch|fault)\b)(?<=[ (])[A-Za-z_]\w*(?=[,)]| <)")
"""A variable among a call's arguments, or the counter of a loop."""


def _numbered(names: re.Pattern[str], text: str) -> str:
    """Each name becomes the place of its first appearance, so that using another value still shows."""
    numbers: dict[str, int] = {}
    return names.sub(lambda name: f"n{numbers.setdefault(name[0], len(numbers))}", text)


def without_names(kind: str, text: str) -> str:
    if kind == "LLVM":
        return _numbered(_LLVM_NAME, text)
    if kind == "plan":
        return _numbered(_PLAN_SYMBOL, _CALL.sub(r"\1", text))
    declared = {variable or kernel for variable, kernel in _CUDA_DECLARATION.findall(text)}
    return _numbered(re.compile(rf"\b(?:{'|'.join(declared)})\b"), text)


def _distinct(code: Code, kind: str) -> dict[str, None]:
    """The texts of this kind, in order. Making the same code twice is no difference."""
    return dict.fromkeys(without_names(kind, text) for its_kind, text in code if its_kind == kind)


def _diff(old: str, new: str) -> list[str]:
    """One added value renumbers all later ones, so only the start of a diff says anything."""
    old_lines, new_lines = old.splitlines(), new.splitlines()
    pairs = enumerate(itertools.zip_longest(old_lines, new_lines))
    first = next((number for number, (one, other) in pairs if one != other), 0)
    window = slice(max(first - 2, 0), first + SHOWN_LINES // 2)
    _, _, _, *lines = difflib.unified_diff(old_lines[window], new_lines[window], lineterm="", n=2)
    return [f"  at line {first + 1}:", *(f"    {line[:160]}" for line in lines[:SHOWN_LINES])]


def differences(base: Code, ours: Code) -> list[str]:
    """Lines to print. There are none if the two have the same kernels, and plans that make the same calls in order."""
    lines = []
    for kind in ("plan", "LLVM", "CUDA"):
        old, new = _distinct(base, kind), _distinct(ours, kind)
        gone, added = [text for text in old if text not in new], [text for text in new if text not in old]
        if gone or added:
            lines.append(f"{kind}: {len(gone)} of {len(old)} only in the base, {len(added)} of {len(new)} only here")
        for pair in itertools.islice(itertools.zip_longest(gone, added, fillvalue=""), SHOWN_PAIRS):
            lines += _diff(*pair)
    return lines
