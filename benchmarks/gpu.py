"""Times Treadle on a GPU beside PyTorch on the same card, and prints a Markdown table. It needs no network."""

import argparse
import functools
import math
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import treadle as td
from benchmarks.measure import Results, measure
from benchmarks.ops import method_ops, torch_ops
from benchmarks.report import detail, report
from benchmarks.rows import traffic
from benchmarks.work import OURS, Amount, Row, Runner, flops
from benchmarks.worker import EngineError
from treadle import models

SMOL_LM2 = {
    "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0, "tie_word_embeddings": True,
}  # fmt: skip
SMALL_MODEL = SMOL_LM2 | {"vocab_size": 256, "hidden_size": 72, "intermediate_size": 96, "num_hidden_layers": 2}


class Devices(NamedTuple):
    """One card, by each engine's name for it."""

    ours: str
    theirs: torch.device

    def wait(self, engine: str) -> None:
        if engine == OURS:
            td.Device[self.ours].synchronize()
        else:
            torch.get_device_module(self.theirs).synchronize()


@dataclass(frozen=True)
class Kernel:
    label: str
    shapes: list[tuple[int, ...]]
    function: Callable[..., Any]
    amount: Amount
    dtype: str = "float32"

    def prepare(self, engine: str, devices: Devices) -> Runner:
        generator = np.random.default_rng(0)
        arrays = (generator.standard_normal(shape, np.float32) for shape in self.shapes)
        if engine == OURS:
            operands = [td.Tensor(array, devices.ours, self.dtype) for array in arrays]
            ops = method_ops(td.Tensor)
            jitted = td.jit(lambda *operands: self.function(ops, *operands))
            return Runner(functools.partial(jitted, *operands), lambda output: output.numpy().astype(np.float32))
        operands = [torch.from_numpy(array).to(devices.theirs, getattr(torch, self.dtype)) for array in arrays]
        function = functools.partial(self.function, torch_ops())
        function = torch.compile(function, dynamic=False) if engine == "torch-compiled" else function
        return Runner(functools.partial(function, *operands), lambda output: output.float().cpu().numpy())


@dataclass(frozen=True)
class Decode:
    """One token at a time, reading the logits after each. The weights are random, in bfloat16."""

    label: str
    entries: dict[str, Any]
    prompt: int
    tokens: int

    @property
    def amount(self) -> Amount:
        return Amount(self.tokens, "tokens")

    def prepare(self, engine: str, devices: Devices) -> Runner:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**self.entries)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        feed = self._ours(model, devices.ours) if engine == OURS else self._theirs(model, devices.theirs)
        tokens = np.random.default_rng(0).integers(0, config.vocab_size, self.prompt + self.tokens).tolist()
        feed(tokens[: self.prompt])
        return Runner(lambda: [feed(tokens[: place + 1]) for place in range(self.prompt, len(tokens))])

    def _ours(self, model: Any, device: str) -> Callable[[list[int]], np.ndarray]:
        with tempfile.TemporaryDirectory() as folder, td.Context(DEV=device):
            model.save_pretrained(folder)
            return td.Context(DEV=device)(models.Session(models.load_decoder(folder)).next_logits)

    def _theirs(self, model: Any, device: torch.device) -> Callable[[list[int]], np.ndarray]:
        model, cache = model.to(device), transformers.DynamicCache()

        @torch.inference_mode()
        def feed(tokens: list[int]) -> np.ndarray:
            if (surplus := cache.get_seq_length() - len(tokens) + 1) > 0:
                cache.crop(-surplus)
            new = torch.tensor([tokens[cache.get_seq_length() :]], device=device)
            return model(new, past_key_values=cache, logits_to_keep=1).logits[0, -1].float().cpu().numpy()

        return feed


def rows(is_small: bool) -> list[Row]:
    plane, sides, heads = ((16384, 8192), (4096, 8192), (4, 16, 4096, 128))
    if is_small:
        plane, sides, heads = (8, 1024), (128,), (1, 2, 128, 32)

    def by_memory(name: str, function: Callable[..., Any], planes: int = 1, vectors: int = 0) -> Row:
        shapes, amount = [plane] * planes + [plane[1:]] * vectors, traffic((planes + 1) * math.prod(plane))
        label = "{}x{}".format(*plane)
        return Row(name, label, [Kernel(label, shapes, function, amount)], 0.95, both)

    def by_cores(name: str, cases: list[Kernel], target: float) -> Row:
        return Row(name, "; ".join(case.label for case in cases), cases, target, ("torch",), tolerance=0.02)

    def matmul(side: int) -> Kernel:
        return Kernel(
            f"{side}^3, bfloat16", [(side, side)] * 2, lambda ops, a, b: a @ b, flops(2 * side**3), "bfloat16"
        )

    both = ("torch", "torch-compiled")
    attention = Kernel(
        "causal, {}x{}x{}x{}, bfloat16".format(*heads),
        [heads] * 3,
        lambda ops, q, k, v: ops.attention(q, k, v),
        flops(2 * math.prod(heads) * heads[2]),
        "bfloat16",
    )
    name, entries = ("a small Llama", SMALL_MODEL) if is_small else ("SmolLM2-135M", SMOL_LM2)
    decode = Decode(f"{name}, 16 tokens after 32", entries, prompt=32, tokens=16)
    return [
        by_memory("copy", lambda ops, x: -x),  # The bandwidth that the next three can hope for.
        by_memory("elementwise", lambda ops, x, a, b: ops.gelu(x * a + b) + x, planes=3),
        by_memory("softmax", lambda ops, x: ops.softmax(x)),
        by_memory("layer-norm", lambda ops, x, weight, bias: ops.layer_norm(x, weight, bias), vectors=2),
        by_cores("matmul", [matmul(side) for side in sides], 0.6),
        by_cores("attention", [attention], 0.5),
        Row("decode", decode.label, [decode], 3.0, ("transformers",), tolerance=0.05),
    ]


class Engine:
    """Answers as a `Worker` does, but in this process: an idle engine takes no time from the card."""

    def __init__(self, name: str, devices: Devices, known: list[Row]) -> None:
        self._name, self._devices, self._rows = name, devices, {row.name: row for row in known}

    def ask(self, method: str, *arguments: Any, patience: float | None = None) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:  # The other rows are still worth having.
            sys.excepthook(type(error), error, error.__traceback__)
            raise EngineError(f"{type(error).__name__}: {error}".partition("\n")[0]) from None

    def prepare(self, row: str, case: int) -> list[np.ndarray]:
        self._runner, self._calls = None, 1
        self._runner = self._rows[row].cases[case].prepare(self._name, self._devices)
        self._runner.run()  # The output that is compared comes from a replay, as those that are timed do.
        return [self._runner.read(self._runner.run())]

    def time_slice(self) -> float:
        """Calls are queued without waiting, so that the card is never idle between two."""
        self._devices.wait(self._name)
        started = time.perf_counter()
        for _ in range(self._calls):
            self._runner.run()
        self._devices.wait(self._name)
        seconds = (time.perf_counter() - started) / self._calls
        self._calls = math.ceil(Row.slice_seconds / seconds)
        return seconds


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    names = [row.name for row in rows(is_small=True)]
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"from {', '.join(names)} (default: all)")
    parser.add_argument("--device", default="CUDA", help="Treadle's name for the card (default CUDA)")
    parser.add_argument("--torch-device", default="cuda", help="PyTorch's name for it, such as mps (default cuda)")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script without a GPU")
    parser.add_argument("--seconds", type=float, default=1, help="of slices, for each engine and shape (default 1)")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.rows if name not in names]:
        parser.error(f"unknown row {unknown[0]!r}: expected one of {', '.join(names)}")
    try:
        td.Device[arguments.device].synchronize()
    except (td.DeviceError, MemoryError) as error:
        parser.exit(1, f"Treadle cannot use {arguments.device}: {error}\n")
    try:
        devices = Devices(arguments.device, torch.zeros(1, device=arguments.torch_device).device)
    except (AssertionError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        remedy = "Install its build for this card, or name another device with --torch-device."
        parser.exit(1, f"PyTorch {torch.__version__} cannot use {arguments.torch_device}: {reason}\n{remedy}\n")

    transformers.logging.disable_progress_bar()
    known = [row for row in rows(arguments.small) if row.name in (arguments.rows or names)]
    chosen = {name for row in known for name in row.engines} - ({"torch-compiled"} if arguments.eager else set())
    engines = {name: Engine(name, devices, known) for name in chosen}
    results: Results = [(row, []) for row in known]
    for row, cases in results:
        for number in range(len(row.cases)):
            cases.append(measure(row, number, engines, arguments.seconds, math.inf))
            print(detail(row, cases[-1]), file=sys.stderr)
    print(report(results))
    return any(result.ratio() is None for _, cases in results for result in cases)


if __name__ == "__main__":
    sys.exit(main())
