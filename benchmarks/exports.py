"""Exports beside `jit`, ONNX Runtime and onnxruntime-web: python -m benchmarks.exports [native] [start] [wasm]"""

import shutil
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

import treadle as td
from benchmarks import minilm
from benchmarks.onnx_models import Feed
from benchmarks.work import CORES
from treadle import models
from treadle.exporting.interface import DTYPES

ROUNDS, SECONDS, LENGTH = 5, 0.7, 128
FOLDER = platformdirs.user_cache_path("treadle-benchmarks") / "exports"
RPATH = "-Wl,-rpath,$ORIGIN"
ONNX_RUNTIME = f"""
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {{each.name: numpy.ones((1, {LENGTH}), "int64") for each in session.get_inputs()}})
"""


def _run(*command: object) -> str:
    return subprocess.run([*map(str, command)], cwd=FOLDER, check=True, stdout=subprocess.PIPE, text=True).stdout


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _median(call: Callable[[], Any]) -> float:
    times = [_seconds(call)]
    while sum(times) < SECONDS:
        times.append(_seconds(call))
    return statistics.median(times)


def _report(row: str, ours: float, theirs: float) -> None:
    print(f"| {row} | {1000 * ours:.1f} ms | {1000 * theirs:.1f} ms | {theirs / ours:.2f} |", flush=True)


def _text(batch: int) -> Feed:
    return minilm.feed_of(np.random.default_rng(0).integers(0, minilm.VOCABULARY, (batch, LENGTH)))


def _export(function: Callable[..., Any], feed: Feed, dynamic: bool) -> None:
    td.export(function, feed, path=FOLDER / "model.so", dynamic=dynamic)
    _run("cc", "-O2", "-I.", Path(__file__).with_name("export_driver.c"), "./model.so", RPATH, "-o", "driver")


def _write(feed: Feed) -> None:
    with open(FOLDER / "inputs", "wb") as file:
        for array in feed.values():
            shape, code = (*array.shape, *[0] * 8)[:8], [each.numpy for each in DTYPES].index(array.dtype)
            file.write(struct.pack("8q2i8xq", *shape, array.ndim, code, array.nbytes) + array.tobytes())


def _beside_jit(row: str, jitted: Callable[..., Any], feed: Feed) -> None:
    _write(feed)
    tensors = {name: td.Tensor(array).realize() for name, array in feed.items()}
    jitted(tensors)
    turns = [(float(_run("./driver", CORES, SECONDS)), _median(lambda: jitted(tensors))) for _ in range(ROUNDS)]
    _report(f"{row} from C, against `jit`", *map(min, zip(*turns)))


def native() -> None:
    encoder, resnet = td.onnx.load(minilm.path()), models.ResNet(18, 1000)
    _export(encoder, _text(8), dynamic=True)
    print(f"MiniLM's library, for any batch and length, has {(FOLDER / 'model.so').stat().st_size:,} bytes.")
    for batch in 1, 8:
        _beside_jit(f"MiniLM, {batch}x{LENGTH},", encoder, _text(batch))

    def classify(feed: dict[str, td.Tensor]) -> td.Tensor:
        return resnet(feed["images"])

    for batch in 1, 8:
        feed = {"images": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}
        _export(classify, feed, dynamic=False)
        _beside_jit(f"ResNet-18, a batch of {batch},", td.jit(classify), feed)


def start() -> None:
    _export(td.onnx.load(minilm.path()), feed := _text(1), dynamic=True)
    _write(feed)
    commands = ("./driver", CORES, 0), (sys.executable, "-c", ONNX_RUNTIME, minilm.path())
    times = ([_seconds(lambda: _run(*command)) for _ in range(ROUNDS)] for command in commands)  # noqa: B023
    _report("A process for one result of MiniLM, against ONNX Runtime from Python", *map(statistics.median, times))


def wasm() -> None:
    td.export(td.onnx.load(minilm.path()), _text(1), path=FOLDER / "model.wasm", dynamic=True)
    _run("npm", "install", "--silent", "--prefix", ".", "onnxruntime-web")
    script = shutil.copy(Path(__file__).with_name("export_driver.mjs"), FOLDER)
    ours, theirs, difference = map(float, _run("node", script, minilm.path(), LENGTH, ROUNDS, SECONDS).split())
    if not difference < 1e-4:
        sys.exit(f"the results differ by {difference}.")
    _report(f"MiniLM, 1x{LENGTH}, as WebAssembly in Node, against onnxruntime-web", ours, theirs)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    parts = {each.__name__: each for each in (native, start, wasm)}
    for name in sys.argv[1:] or parts:
        parts[name]()
