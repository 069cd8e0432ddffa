"""Prints the peak resident memory of a process that runs a GGUF file, beside that file's size and the cache's."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.gguf_rows import F16, Q4_K_M, Q8_0, Model
from benchmarks.language import TEXT

TARGET = 200e6
"""The bytes that a process may take beyond the file and the cache."""
REPLY = 16
HEADER = """\
| Model | Loading | File | Peak while loading | Cache | Peak | Beyond the file and the cache | Target |
|---|--:|--:|--:|--:|--:|--:|--:|"""


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def made(model: Model) -> Path:
    return model.path


def measured(path: Path, context: int) -> tuple[float, int, int, int]:
    """The seconds that loading takes, the peak until then, the bytes of a full cache, and the peak once it is full."""
    from treadle import models

    started = time.perf_counter()
    model = models.load(path, context)
    seconds, loading_peak = time.perf_counter() - started, peak_bytes()
    prompt = model.tokenizer.decode(model.tokenizer.encode(TEXT * (context // 32))[: context - REPLY])
    "".join(model.generate(prompt, REPLY, raw=True))
    layers, heads, head_size = model.session.decoder.cache_shape
    return seconds, loading_peak, 2 * layers * heads * context * head_size * 4, peak_bytes()


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.resident_memory", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fill a context of 512 tokens, not 2,048")
    context = 512 if parser.parse_args().quick else 2048
    print(HEADER)
    for model in (F16, Q8_0, Q4_K_M):
        path = in_new_process(made, model)  # A process inherits the peak of its parent, which so must stay small.
        seconds, loading_peak, cache, peak = in_new_process(measured, path, context)
        file = path.stat().st_size
        sizes = [f"{size / 1e6:.0f} MB" for size in (file, loading_peak, cache, peak, peak - file - cache, TARGET)]
        missed = ", missed" if peak - file - cache > TARGET else ""
        print(f"| {model.label} | {seconds:.2f} s | {' | '.join(sizes)}{missed} |", flush=True)


if __name__ == "__main__":
    main()
