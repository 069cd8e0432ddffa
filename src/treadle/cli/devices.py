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
    size = f"{target.threads} processors, {device.total_bytes / (1 << 30):.1f} GiB, " if device.total_bytes else ""
    return (
        f"{device.title}: {target.name}, {size}"
        f"{target.block_threads} threads and {target.scratch_bytes >> 10} KiB a block"
        f"{'' if device.target.has_float64 else ', emulated float64'}"
    )


def _check(name: str | None) -> None:
    if not name or is_on_host(name := td.Device[name].name):
        raise td.ArgumentError(f"--check needs the name of a GPU, such as {', '.join(ACCELERATORS)}, got {name}.")
    device = accelerator(name)
    print(f"{name}: {_described(name)}\nDriver: {device.driver}")
    print(f"Treadle {td.__version__}, Python {platform.python_version()}, {platform.platform()}\n")
    for feature in features_of(device):
        fault = trust_in(device).check(feature)
        print(f"{feature:20} {f'FAILED: {fault}' if fault else 'passed'}", flush=True)
    if faulty := trust_in(device).faulty:
        raise td.DeviceError(f"{name} failed its check of {', '.join(faulty)}.")


def run(arguments: argparse.Namespace) -> None:
    if arguments.check:
        return _check(arguments.name)
    cpu = target_of("CPU", settings())
    rows = {"CPU": f"{cpu.cpu}: {settings().THREADS} threads, {8 * cpu.vector_bytes}-bit vectors"}
    for backend in ACCELERATORS:
        try:
            count = device_count(backend)
        except td.DeviceError:
            count = 0
        rows |= {name: _described(name) for name in (backend, *(f"{backend}:{number}" for number in range(1, count)))}
    rows |= {"REF": "evaluates graphs with NumPy", "SIM": f"interprets kernels for TARGET={settings().TARGET}"}
    if arguments.name:
        (device := td.Device[arguments.name]).synchronize()
        rows = {device.name: rows.get(device.name) or rows[backend_of(device.name)]}
    for name, text in rows.items():
        print(f"{'*' if name == td.Device.DEFAULT else ' '} {name:7} {text}")
