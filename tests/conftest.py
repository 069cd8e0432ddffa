"""Every test runs with the verifiers on, and with a compile cache that lasts for one run."""

import os
import tempfile

os.environ["TREADLE_VERIFY"] = "1"
os.environ.setdefault("DEV", "CPU")  # Even beside a GPU.
if "TREADLE_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="treadle-tests-")
    os.environ["TREADLE_CACHE_DIR"] = _cache.name
