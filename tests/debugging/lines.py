import inspect
import re


def marked(mark):
    """The number of the first line at or after the caller's function's start that ends in the comment `mark`."""
    lines, first = inspect.getsourcelines(inspect.currentframe().f_back)
    return next(number for number, line in enumerate(lines, first) if line.rstrip().endswith(f"# {mark}"))


def named(raised):
    """The number of the first line of a test that an error names."""
    return int(re.search(r"^  .*test_\w+\.py:(\d+), in ", str(raised.value), re.MULTILINE)[1])
