"""Ctrl-C and progress in loops that would run for hours. The child process sends the signal to itself."""

import subprocess
import sys

SCRIPT = """
import os, signal, threading
import treadle as td
from treadle import Tensor, Variable

signal.signal(signal.SIGINT, signal.default_int_handler)
a, b = (Tensor([0], dtype="int64", device="CPU") for _ in range(2))

def press():
    signal.raise_signal(signal.SIGINT)

def step(i):
    a.assign(a + 1)
    td.loop(3, lambda j: b.assign(b + a - a + 1))

def interrupted(function):
    try:
        function()
    except KeyboardInterrupt:
        return signal.getsignal(signal.SIGINT) is signal.default_int_handler

def count(n):
    return Variable("n", 0, 10**12).bind(n)

def spin(n):
    return td.scan(lambda c, _: (c + 1, None), b, length=count(n))[0]

# A loop that assigns keeps its whole iterations.
seen = []
assert interrupted(lambda: td.loop(10**12, step, progress=lambda done: (seen.append(done), len(seen) == 2 and press())))
assert len(seen) == 2 and 0 < seen[0] < seen[1] <= a.item() <= seen[1] + 1 and b.item() == 3 * a.item()

# A second Ctrl-C abandons it.
before = a.item(), b.item()
assert interrupted(lambda: td.loop(10**12, step, progress=lambda done: (press(), press())))

# So does one while hoisted work runs, which is not counted as progress.
seen.clear()
assert interrupted(
    lambda: td.loop(5, lambda i: a.assign(a + spin(10**12)), progress=lambda done: (seen.append(done), press()))
)
assert seen == [0]

# A jitted loop and a lazy scan are abandoned.
jitted = td.jit(lambda n: td.loop(n, step))
for function in (lambda n: jitted(count(n)), lambda n: spin(n).realize()):
    function(0)
    threading.Timer(0.2, press).start()
    assert interrupted(lambda: function(10**12))
assert (a.item(), b.item()) == before
jitted(count(2))
assert (a.item(), b.item()) == (before[0] + 2, before[1] + 6)
"""


def test_ctrl_c_leaves_whole_iterations():
    child = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=50)
    assert child.returncode == 0, child.stderr
