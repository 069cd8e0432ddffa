"""Programs that call an export named "model" in a folder: from C, here or emulated, and from Node."""

import json
import struct
import subprocess
from pathlib import Path

import numpy as np

import treadle as td
from treadle import Tensor, nn
from treadle.exporting.interface import DTYPES, STATUSES
from treadle.exporting.linking import find_tools

DRIVER, ARM = Path(__file__).with_name("driver.c"), Path("/usr/aarch64-linux-gnu/lib")
RECORD = struct.Struct("8q2i8xq")
SCRIPT = """
import { readFileSync } from "node:fs";
import { load } from "./model.mjs";
const model = await load(), text = (_, value) => (ArrayBuffer.isView(value) ? Array.from(value, String) : value);
const call = (values) => Object.fromEntries(model.inputs.map(({ name }, at) => [name, values[at]]));
console.log(JSON.stringify(JSON.parse(readFileSync(0)).flatMap((each) => Object.values(model.run(call(each)))), text));
"""


class Refused(Exception):
    pass


def run(folder, *command, **options):
    return subprocess.run([*map(str, command)], cwd=folder, check=True, stdout=subprocess.PIPE, **options).stdout


def cross_compile(folder, triple):
    tools = find_tools()
    options = ["-ffreestanding", "-w", "-isystem", tools / "lib/include", "-I."]
    run(folder, tools / "zig", "clang", f"--target={triple}", *options, "-c", DRIVER, "-o", "driver.o")


def through_driver(folder, calls, *command):
    """The outputs of all the calls, in one list."""
    with open(folder / "calls", "wb") as file:
        for array in (array for call in calls for array in call):
            code = [each.numpy for each in DTYPES].index(array.dtype)
            file.write(RECORD.pack(*(*array.shape, *[0] * 8)[:8], array.ndim, code, array.nbytes) + array.tobytes())
    status = subprocess.run(command, cwd=folder, timeout=120, stdin=subprocess.DEVNULL).returncode
    assert 0 <= status < len(STATUSES), "it crashed"
    rest, results = (folder / "results").read_bytes(), []
    if status:
        raise Refused(STATUSES[status], rest[-512:].partition(b"\0")[0].decode())
    while rest:
        *shape, rank, code, nbytes = RECORD.unpack_from(rest)
        results.append(np.frombuffer(rest[RECORD.size :][:nbytes], DTYPES[code].numpy).reshape(shape[:rank]))
        rest = rest[RECORD.size + nbytes :]
    return results


def from_c(folder, calls, *emulator, library="./model.so"):
    run(folder, "g++", "-w", "-I.", DRIVER, library, "-Wl,-rpath,$ORIGIN", "-o", "driver")
    return through_driver(folder, calls, *emulator, "./driver")


def under_qemu(folder, calls, processor="max"):
    cross_compile(folder, "aarch64-linux-gnu")
    parts = [ARM / name for name in ("crt1.o", "crti.o", "crtn.o", "libc.so.6", "ld-linux-aarch64.so.1")]
    options = ["-dynamic-linker", "/lib/ld-linux-aarch64.so.1", "-rpath", "$ORIGIN", "-rpath-link", ARM]
    run(folder, "aarch64-linux-gnu-ld", *options, "driver.o", "./model.so", *parts, "-o", "driver")
    return through_driver(folder, calls, "qemu-aarch64", "-cpu", processor, "-L", ARM.parent, "./driver")


def in_node(folder, calls):
    (folder / "script.mjs").write_text(SCRIPT)
    # As text, since JSON has no NaN.
    given = [
        [{"data": [*map(json.dumps, each.ravel().tolist())], "shape": each.shape} for each in call] for call in calls
    ]
    outputs = json.loads(run(folder, "node", "script.mjs", input=json.dumps(given).encode()))
    return [np.array(each["data"], np.float64).reshape(each["shape"]) for each in outputs]


def sample():
    """A function with a lookup, attention, a loop, state and weights for a file; calls of it; and Treadle's results."""
    Tensor.manual_seed(0)
    table, layer, total = nn.Embedding(1200, 64), nn.Linear(64, 96), Tensor.zeros(96).contiguous()

    def function(ids, scale):
        x = table(ids)
        y = layer(x.scaled_dot_product_attention(x, x) * scale).gelu()
        total.assign(total + y.sum(0))
        return td.scan(lambda z, _: (z.sin() + 1, None), y, length=3)[0].double().atan(), total * 2

    generator = np.random.default_rng(0)
    calls = [(generator.integers(0, 1200, length), np.array(0.5, np.float32)) for length in (40, 3, 1, 300)]
    expected = [each.numpy() for call in calls for each in function(*map(Tensor, call))]
    total.assign(total.zeros_like())
    return function, calls, expected


def assert_all_close(results, expected, tolerance=2e-5):
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance * np.abs(wanted).max(initial=0))
