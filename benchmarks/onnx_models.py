"""An ONNX file as a function from inputs by name to outputs by name, in each engine that loads one."""

from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.work import CORES, OURS

SERIAL_ONNXRUNTIME = "onnxruntime-serial"
"""Runs each request on its caller's thread alone, as is usual in a server that has several."""

Feed = Mapping[str, Any]
Model = Callable[[Feed], Mapping[str, Any]]
"""Takes arrays, or the engine's own outputs. `np.asarray` reads an output."""


def onnxruntime_session(model: bytes | str, threads: int = CORES) -> Any:
    """`model` is an ONNX file's bytes or its path."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load_model(engine: str, path: str) -> Model:
    if engine == OURS:
        import treadle as td

        return td.onnx.load(path)
    session = onnxruntime_session(path, 1 if engine == SERIAL_ONNXRUNTIME else CORES)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed)))


def download(repository: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)
