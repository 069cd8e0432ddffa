"""List the devices, and for each that cannot be used, what is missing."""

import argparse
import platform

import treadle as td
from treadle.runtime.devices import ACCELERATORS, accelerator, backend_of, device_count, is_on_host, target_of
from treadle.runtime.features.names import features_of
from treadle.runtime.features.trust import trust_in
from treadle.support.settings import settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="DEVICE", help="only this one; fails if it cannot be used")
    parser.add_argument("--check", action="store_true", help="run each of that GPU's features against the CPU")
    parser.set_defaults(run=run)


def _described(name: str) -> str:
    try:
        device = accelerator(name)
    except (td.DeviceError, MemoryError) as error:
        return f"not usable: {error}"
    target = device.target
    facts = [target.name]
    if device.total_bytes:
        facts += [f"{target.threads} processors", f"{device.total_bytes / 2**30:.1f} GiB"]
    facts.append(f"{target.block_threads} threads and {target.scratch_bytes // 2**10} KiB a block")
    if not target.has_float64:
        facts.append("emulated float64")
    return f"{device.title}: {', '.join(facts)}"


def _names(backend: str) -> list[str]:
    """The name of each of a backend's devices. The first is listed even if it is missing, so as to say why."""
    try:
        count = device_count(backend)
    except td.DeviceError:
        count = 0
    return [backend, *(f"{backend}:{number}" for number in range(1, count))]


def _list(only: str | None) -> None:
    cpu = target_of("CPU", settings())
    rows = {"CPU": f"{cpu.cpu}: {settings().THREADS} threads, {8 * cpu.vector_bytes}-bit vectors"}
    for backend in ACCELERATORS:
        rows |= {name: _described(name) for name in _names(backend)}
    rows |= {"REF": "evaluates graphs with NumPy", "SIM": f"interprets kernels for TARGET={settings().TARGET}"}
    if only:
        device = td.Device[only]
        device.synchronize()  # Raises if the device cannot be used.
        rows = {device.name: rows.get(device.name) or rows[backend_of(device.name)]}
    for name, text in rows.items():
        print(f"{'*' if name == td.Device.DEFAULT else ' '} {name:7} {text}")


def _check(given: str | None) -> None:
    need = f"--check needs the name of a GPU, such as {', '.join(ACCELERATORS)}"
    if not given:
        raise td.ArgumentError(f"{need}. `treadle devices` lists them.")
    name = td.Device[given].name
    if is_on_host(name):
        raise td.ArgumentError(f"{need}, got {name}.")
    device = accelerator(name)
    print(f"{name}: {_described(name)}\nDriver: {device.driver}")
    print(f"Treadle {td.__version__}, Python {platform.python_version()}, {platform.platform()}\n")
    for feature in features_of(device):
        fault = trust_in(device).check(feature)
        outcome = f"FAILED: {fault}" if fault else "passed"
        print(f"{feature:20} {outcome}", flush=True)
    if faulty := trust_in(device).faulty:
        raise td.DeviceError(f"{name} failed its check of {', '.join(faulty)}.")


def run(arguments: argparse.Namespace) -> None:
    if arguments.check:
        _check(arguments.name)
    else:
        _list(arguments.name)
