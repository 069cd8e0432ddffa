"""Stands in for Ctrl-C at a place that a test chooses."""

import sys


def is_interrupted(function, tracer):
    """Whether `tracer`, a function for `sys.settrace`, stopped `function` with a `KeyboardInterrupt`."""
    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False
