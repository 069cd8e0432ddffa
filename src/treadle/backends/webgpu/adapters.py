"""Finding wgpu's adapters, and making a target from the limits of one."""

from __future__ import annotations

import functools
import importlib
from contextlib import suppress
from typing import Any

from treadle.support.errors import DeviceError
from treadle.targets.target import Target

TRIPLE = "wgsl"
INT64, SUBGROUPS = "shader-int64", "subgroup"
MOST_THREADS, MOST_BUFFERS = 1024, 64
MOST_BLOCKS = 4096
"""Few blocks, since a kernel whose sizes vary starts as many as its greatest sizes need."""
ASSUMED_PROCESSORS, ASSUMED_CACHE_BYTES = 16, 4 << 20
"""WebGPU tells neither. These are those of a laptop's GPU."""
LEAST_SUBGROUP = 4
"""A driver may choose a size for each kernel, but none is smaller than this."""
_PREFERENCE = {"DiscreteGPU": 0, "IntegratedGPU": 1, "Unknown": 2, "CPU": 3}


@functools.cache
def wgpu() -> Any:
    """The package, limited to its primary back ends, which leaves out OpenGL."""
    try:
        module = importlib.import_module("wgpu")
    except ImportError:
        raise DeviceError(
            'WEBGPU needs the package wgpu. In Treadle\'s source folder, run: pip install ".[webgpu]"'
        ) from None
    with suppress(RuntimeError):  # The program has used wgpu already.
        importlib.import_module("wgpu.backends.wgpu_native.extras").set_instance_extras(backends=["Primary"])
    return module


def is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


@functools.cache
def found_adapters() -> list[Any]:
    """Discrete GPUs first, and software last."""
    every = wgpu().gpu.enumerate_adapters_sync()
    if not every:
        raise DeviceError(
            "WEBGPU found no Metal, Vulkan or Direct3D 12 driver. Install the one from your GPU's maker, or to run on "
            "the CPU, Debian's mesa-vulkan-drivers."
        )
    if not (able := [each for each in every if INT64 in each.features]):
        raise DeviceError(f"WEBGPU needs 64-bit integers in shaders, which {every[0].info['device']} lacks.")
    return sorted(able, key=lambda each: _PREFERENCE.get(each.info["adapter_type"], _PREFERENCE["Unknown"]))


def target_of_adapter(adapter: Any) -> Target:
    info, limits = adapter.info, adapter.limits
    shared_bytes = limits["max-compute-workgroup-storage-size"]
    return Target(
        "webgpu",
        TRIPLE,
        f"{info['device']}, {info['backend_type']}, {info['description']}",
        "",
        vector_bytes=16,
        registers=128,
        has_fma=True,
        has_f16c=True,
        l1_bytes=shared_bytes,
        l2_bytes=ASSUMED_CACHE_BYTES,
        threads=ASSUMED_PROCESSORS,
        block_threads=min(
            limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"], MOST_THREADS
        ),
        scratch_bytes=shared_bytes,
        warp=LEAST_SUBGROUP if SUBGROUPS in adapter.features else 0,
        most_blocks=min(limits["max-compute-workgroups-per-dimension"], MOST_BLOCKS),
        has_float64=False,
        most_buffers=min(limits["max-storage-buffers-per-shader-stage"], MOST_BUFFERS),
    )
