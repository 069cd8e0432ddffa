"""From a case that fails to a report on the smallest one that still does."""

import re
import time
import traceback

from treadle.runtime.families import forget_families

SHRINKING_SECONDS = 90


def problem_of(case):
    """What went wrong, or None."""
    forget_families()  # A case must fail alone as it did after the others.
    try:
        case.check()
    except Exception:
        return traceback.format_exc(-4)
    return None


def _kind(problem):
    """The class of the error. A smaller case that raises another has most likely been made invalid."""
    return re.findall(r"^[\w.]+Error\b", problem, re.MULTILINE)[-1:]


def report(case, problem, attempt=problem_of):
    """Code to paste, with the problem in comments. `attempt` is as `problem_of`."""
    deadline, has_shrunk = time.monotonic() + SHRINKING_SECONDS, True
    while has_shrunk:
        has_shrunk = False
        for candidate in case.simpler():
            if time.monotonic() > deadline:
                break
            if (found := attempt(candidate)) and _kind(found) == _kind(problem):
                case, problem, has_shrunk = candidate, found, True
                break
    return f"{case.source()}\n{commented(problem)}"


def commented(text):
    return "".join(f"# {line}\n" for line in text.splitlines())


def failure(case):
    """None if the case passes, and otherwise its report."""
    return (problem := problem_of(case)) and report(case, problem)


def without_each(items):
    """The sequence with one item left out, starting with the last."""
    return (items[:place] + items[place + 1 :] for place in reversed(range(len(items))))


def call_of(case, imports="*"):
    """Code that checks a case whose `repr` can be evaluated."""
    return f"from {type(case).__module__} import {imports}\n\n{case!r}.check()"
