"""Which devices this machine has, and what each compiles for. No driver is loaded until it is needed."""

from __future__ import annotations

import functools
import threading
import warnings

from treadle.backends.cuda import driver
from treadle.backends.interface import Accelerator, Backend, Host
from treadle.runtime.distributed.world import local_rank
from treadle.support.errors import DeviceError
from treadle.support.forks import fork_delay
from treadle.support.settings import Settings, default_threads, parse_device
from treadle.targets.target import GPUS, Target, target_for, with_tf32

ACCELERATORS = ("CUDA", "CL", "WEBGPU")
DEFAULT_CUDA_TARGET = "sm_90"
HOST = Host()
FEWEST_TUNED_THREADS = 2
"""Code that is tuned for one thread has no tasks, so it could not serve a process with more."""
MOST_OVERSUBSCRIPTION = 4
"""No one runs more threads than this for each core. A larger THREADS asks how another machine would fare."""

opened: dict[str, Accelerator | str] = {}
"""Each accelerator that has been asked for, or why it cannot be used."""
_opening = threading.RLock()


def backend_of(device: str) -> str:
    return device.partition(":")[0]


def number_of(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def is_on_host(device: str) -> bool:
    return backend_of(device) not in ACCELERATORS


def device_count(backend: str) -> int:
    """Raises DeviceError, with the remedy, where there are none."""
    if backend == "CL":
        from treadle.backends.opencl.device import found_devices

        return len(found_devices())
    if backend == "WEBGPU":
        from treadle.backends.webgpu.adapters import found_adapters

        return len(found_adapters())
    driver.start()
    return int(driver.call("cuDeviceGetCount"))


def _open(device: str) -> Accelerator:
    backend, number = backend_of(device), number_of(device)
    if number >= (count := device_count(backend)):
        noun = "device" if count == 1 else "devices"
        raise DeviceError(f"there is no {device}: this machine has {count} {backend} {noun}.")
    if backend == "CL":
        from treadle.backends.opencl.device import OpenClDevice, found_devices

        return OpenClDevice(device, found_devices()[number])
    if backend == "WEBGPU":
        from treadle.backends.webgpu.adapters import found_adapters
        from treadle.backends.webgpu.device import WebGpuDevice

        return WebGpuDevice(device, found_adapters()[number])
    from treadle.backends.cuda.device import CudaDevice

    return CudaDevice(device, number)


def _tried(device: str) -> Accelerator | str:
    """The opened device, or why it cannot be used."""
    if device not in opened:
        with fork_delay.lock, _opening:
            try:
                opened[device] = opened.get(device) or _open(device)
            except DeviceError as error:
                opened[device] = str(error)
    return opened[device]


def accelerator(device: str) -> Accelerator:
    if isinstance(found := _tried(device), str):
        raise DeviceError(found)
    return found


def backend_for(device: str) -> Backend:
    return HOST if is_on_host(device) else accelerator(device)


def accelerator_with(target: Target) -> Accelerator | None:
    """An open accelerator that runs code for `target`."""
    usable = (each for each in opened.copy().values() if not isinstance(each, str))
    return next((each for each in usable if target in (each.target, with_tf32(each.target))), None)


def has_cuda() -> bool:
    """Whether there is a driver and a GPU. It opens no GPU, and so takes none from another process."""
    try:
        return device_count("CUDA") > 0
    except DeviceError:
        return False


def own_device(backend: str) -> str:
    """The ranks of a machine take its GPUs in turn. Any other process takes the first."""
    if is_on_host(backend) or not (rank := local_rank()):
        return backend
    return parse_device(f"{backend}:{rank % device_count(backend)}")


@functools.cache
def default_device(named: str | None = None) -> str:
    """`named` is the setting DEV. All ranks get the same one, so without a number it means each rank's own GPU."""
    if named:
        return own_device(named) if named in ACCELERATORS else named
    if not has_cuda():
        return "CPU"
    device = own_device("CUDA")
    try:
        return accelerator(device).name
    except (DeviceError, MemoryError) as error:  # Other programs may have filled the card.
        if local_rank() is not None:
            warnings.warn(f"this rank cannot use {device}, so its default device is CPU: {error}", stacklevel=2)
        return "CPU"


def _tuned_threads(name: str, settings: Settings) -> int:
    """The threads to tune for.

    The host's code ignores THREADS, so that one cache serves every process. But a search must time what will run.
    """
    usual = max(default_threads(), FEWEST_TUNED_THREADS)
    is_another_machine = MOST_OVERSUBSCRIPTION * usual < settings.THREADS
    return usual if name == "host" and not settings.BEAM and not is_another_machine else settings.THREADS


def target_of(device: str, settings: Settings) -> Target:
    """A GPU that is present has its own target. Other devices follow TARGET if they could run it, as SIM can."""
    backend, name = backend_of(device), settings.TARGET
    if backend in ("CL", "WEBGPU") or (backend == "CUDA" and not isinstance(_tried(device), str)):
        target = accelerator(device).target
    elif backend == "CUDA":
        target = GPUS[name if name.startswith("sm_") else DEFAULT_CUDA_TARGET]
    else:
        name = "host" if backend == "CPU" and name in GPUS else name
        target = target_for(name, _tuned_threads(name, settings))
    return with_tf32(target) if settings.ALLOW_TF32 else target
