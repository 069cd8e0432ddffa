"""Times a new process, from its start until it prints."""

import os
import subprocess
import time


def time_to_output(command: list[str], compile_cache: str) -> tuple[float, bytes]:
    caches = {"TREADLE_CACHE_DIR": compile_cache, "CACHEDB": os.path.join(compile_cache, "tinygrad.db")}
    started = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | caches, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first = os.read(process.stdout.fileno(), 1)
        seconds = time.perf_counter() - started
        rest, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(errors.decode(errors="replace").strip().rpartition("\n")[2])
    return seconds, (first + rest).strip()
