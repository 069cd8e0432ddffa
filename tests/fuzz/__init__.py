"""Differential fuzzers. `python -m fuzz`, with this folder's parent on the path, runs them for a given time.

Each fuzzer is a module whose `draw(seed)` gives a case. A case has `check()`, which raises if Treadle is wrong,
`simpler()`, which yields smaller cases to try, and `source()`, which is code to paste.
"""
