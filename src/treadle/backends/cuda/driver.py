"""The only way to NVIDIA's driver: `call`, which checks every return code."""

from __future__ import annotations

import ctypes
import functools
import importlib
from typing import Any

from treadle.support.errors import DeviceError

LIBRARY = "libcuda.so.1"
OLDEST_VERSION = 13000
INSTALL = 'In Treadle\'s source folder, run: pip install ".[cuda]"'

_DRIVERS = "Install a driver for CUDA 13 (version 580 or later) from https://www.nvidia.com/drivers"
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "There is no NVIDIA GPU, or CUDA_VISIBLE_DEVICES hides it.",
    "CUDA_ERROR_STUB_LIBRARY": f"The {LIBRARY} that was found is the toolkit's stub. {_DRIVERS}",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "The driver's library and kernel module differ. Reboot after an update.",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not survive a fork. Start processes with the method 'spawn'.",
    "CUDA_ERROR_INVALID_IMAGE": f"The driver may be older than NVRTC. {_DRIVERS}",
}


@functools.cache
def bindings() -> Any:
    """The module `cuda.bindings.driver`. It is slow to import, so the driver's library is looked for first."""
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        raise DeviceError(
            f"CUDA needs NVIDIA's driver, but {LIBRARY} was not found. {_DRIVERS}, or give this container a GPU."
        ) from None
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise DeviceError(f"CUDA needs the package cuda-bindings. {INSTALL}") from None


def call(name: str, *arguments: object) -> Any:
    """What the driver's function `name` gives after its status: one value, or None."""
    function = getattr(bindings(), name)
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The driver is too old to have the function.
        raise DeviceError(f"{name} could not be called: {error}. {_DRIVERS}") from None
    if not status:
        return results[0] if results else None
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError(f"CUDA is out of memory in {name}.")
    raise DeviceError(f"{name} failed with {status.name}. {_REMEDIES.get(status.name, '')}".strip())


def start() -> None:
    """An older driver would start too, and fail only when it is given its first kernel."""
    call("cuInit", 0)
    if (version := call("cuDriverGetVersion")) < OLDEST_VERSION:
        raise DeviceError(f"NVIDIA's driver is for CUDA {version // 1000}.{version % 1000 // 10}. {_DRIVERS}")


def attribute(device: object, name: str) -> int:
    which = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")  # These enums take no subscript.
    return int(call("cuDeviceGetAttribute", which, device))
