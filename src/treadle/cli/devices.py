"""List the devices, and for each that cannot be used, what is missing."""

import argparse

import treadle as td
from treadle.runtime.devices import ACCELERATORS, accelerator, backend_of, device_count, target_of
from treadle.support.settings import settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="DEVICE", help="only this one; fails if it cannot be used")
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


def run(arguments: argparse.Namespace) -> None:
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
