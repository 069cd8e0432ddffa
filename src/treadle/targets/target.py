"""What the heuristics and the code generator know about a processor."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from treadle.ir.dtype import DType
from treadle.support.platform import cache_bytes, is_amx_granted, loaded_triple
from treadle.targets.dot_units import DotUnit, dot_units
from treadle.targets.matrix_units import AMD, APPLE, NVIDIA, NVIDIA_FLOATS, NVIDIA_INTEGERS, TF32, MatrixUnit

DEFAULT_L1_BYTES, DEFAULT_L2_BYTES = 32 << 10, 512 << 10
"""Small caches for today, because a tile that overflows a cache loses more than one that leaves it part empty."""
WARP = 32
"""The threads of an NVIDIA GPU that run in step."""
COMMON_SHARED_BYTES = 96 << 10
"""A block may have this much shared memory on every NVIDIA GPU since sm_80."""
ARGUMENT_BYTES = 8
"""The size of a pointer or an integer that a GPU's kernel is given."""
VARIABLE_BYTES = 8 * ARGUMENT_BYTES
"""Of a kernel's arguments, what is left for its run-time variables."""
CUDA_PARAMETER_BYTES = 4096
"""All of a kernel's arguments may take this much on every NVIDIA GPU."""

_SSE2 = frozenset({"sse2"})
_AVX2 = _SSE2 | {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe", "popcnt"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_AMX = frozenset({"amx-tile", "amx-int8", "amx-bf16"})
CPUS = {
    "amx": ("x86_64", "x86-64-v4", _AVX512 | _AMX | {"avx512vnni"}),
    "avx512bf16": ("x86_64", "x86-64-v4", _AVX512 | {"avx512vnni", "avx512bf16"}),
    "avx512vnni": ("x86_64", "x86-64-v4", _AVX512 | {"avx512vnni"}),
    "avxvnni": ("x86_64", "x86-64-v3", _AVX2 | {"avxvnni"}),
    "neondot": ("aarch64", "generic", frozenset({"neon", "dotprod"})),
    "avx512": ("x86_64", "x86-64-v4", _AVX512),
    "avx2": ("x86_64", "x86-64-v3", _AVX2),
    "sse2": ("x86_64", "x86-64", _SSE2),
    "neon": ("aarch64", "generic", frozenset({"neon"})),
}


@dataclass(frozen=True, slots=True)
class Target:
    """A CPU or a GPU to generate code for."""

    name: str
    triple: str
    cpu: str
    features: str
    """In LLVM's spelling: `+avx2,+fma,-avx512f`."""
    vector_bytes: int
    registers: int
    """How many vector registers there are."""
    has_fma: bool
    has_f16c: bool
    """Conversion between half and float is an instruction."""
    l1_bytes: int
    l2_bytes: int
    threads: int
    """How many tasks run at once."""
    block_threads: int = 1
    """The most threads that may run one task together."""
    scratch_bytes: int = 64 << 20
    """The most that one task may use; on a GPU, the shared memory of a block."""
    warp: int = 0
    """How many threads can exchange values without memory."""
    matrix_units: tuple[MatrixUnit, ...] = ()
    dot_units: tuple[DotUnit, ...] = ()
    """The matrix units of a CPU."""
    most_blocks: int = 65535
    """In one launch. A kernel with more tasks has a loop over them, which takes registers."""
    has_asynchronous_copies: bool = False
    """A copy to shared memory can go on while the thread does other work."""
    has_ldexp: bool = False
    """Scaling a vector by powers of two is an instruction."""
    rounds_to_bfloat16: bool = False
    """Conversion from float to bfloat16 is an instruction."""
    has_float64: bool = True
    """Apple's GPUs and most WebGPU adapters have none."""
    has_maths_library: bool = True
    """Kernels can call C's, for the few functions that they do not compute in line."""
    has_poison: bool = False
    """A shift or a conversion that is out of range spoils only its own result, as in LLVM IR. In C it is undefined."""
    most_buffers: int = sys.maxsize
    """How many buffers one kernel can be given."""
    multipliers: int = 2
    """How many vector multiply-adds a core starts in a cycle."""
    issue_width: int = 4
    """How many instructions of any kind it starts in a cycle."""
    access_cost: int = 4
    """Reading or writing a stored element, in instructions: the outer caches move a vector in about so many."""
    launch_cost: int = 2000
    """Starting one more kernel, in instructions on one element: a call, and the wait until its threads have ended."""
    serial_elements: int = 1 << 15
    """One thread computes so many elements in the few microseconds that it takes to share work out."""
    shared_cache_bytes: int = 8 << 20
    """How much of the last cache a value can count on, since other cores and other values use it too."""
    crowding_bytes: int = 1024
    """Addresses that lie a multiple of this apart fall into at most 4 of the 64 sets of an L1 cache."""

    @property
    def has_work_groups(self) -> bool:
        return self.block_threads > 1

    def multiplies(self, dtype: DType) -> bool:
        """Whether a matrix unit takes factors of `dtype`."""
        return dtype in (*(unit.dtypes[0] for unit in self.matrix_units), *(unit.left for unit in self.dot_units))

    @property
    def staging_bytes(self) -> int:
        """What a kernel's staged values may take."""
        if self.warp:  # Fusion is then the same on every card, and several blocks fit on a processor.
            return min(self.scratch_bytes, COMMON_SHARED_BYTES) // 2
        return min(self.l2_bytes, self.scratch_bytes) // 2


WASM = Target(
    "wasm", "wasm32-unknown-unknown", "generic", "+simd128", vector_bytes=16, registers=16, has_fma=False,
    has_f16c=False, l1_bytes=DEFAULT_L1_BYTES, l2_bytes=DEFAULT_L2_BYTES, threads=1, has_maths_library=False,
    has_poison=True,
)  # fmt: skip
"""WebAssembly with SIMD, for exports. Its engines have the registers of x86-64 at least."""


def _gpu(name: str, triple: str, threads: int, l2_bytes: int, scratch: int, units: tuple[MatrixUnit, ...]) -> Target:
    return Target(
        name, triple, name, "", vector_bytes=16, registers=255, has_fma=True, has_f16c=True,
        l1_bytes=128 << 10, l2_bytes=l2_bytes, threads=threads, block_threads=1024, scratch_bytes=scratch,
        warp=WARP, matrix_units=units, rounds_to_bfloat16=True, has_asynchronous_copies=units == NVIDIA,
        most_blocks=1 << 20, most_buffers=(CUDA_PARAMETER_BYTES - VARIABLE_BYTES) // ARGUMENT_BYTES,
    )  # fmt: skip


# The last two serve the simulator alone.
GPUS = {
    each.name: each
    for each in (
        _gpu("sm_80", "nvptx64-nvidia-cuda", 108, 40 << 20, 163 << 10, NVIDIA),
        _gpu("sm_90", "nvptx64-nvidia-cuda", 132, 50 << 20, 227 << 10, NVIDIA),
        _gpu("apple", "air64-apple-macosx", 16, 8 << 20, 32 << 10, APPLE),
        _gpu("gfx1100", "amdgcn-amd-amdhsa", 96, 6 << 20, 64 << 10, AMD),
    )
}


def tightest(targets: Sequence[Target]) -> Target:
    """The one to plan for, so that the kernels fit all of `targets`."""
    smallest = min(targets, key=lambda target: target.staging_bytes)
    return replace(smallest, most_buffers=min(target.most_buffers for target in targets))


def with_tf32(target: Target) -> Target:
    if target.matrix_units != NVIDIA:
        return target
    return replace(target, matrix_units=(*NVIDIA_FLOATS, TF32, *NVIDIA_INTEGERS))


def architecture(triple: str) -> str:
    """The instruction set of a triple, under one name on every system."""
    return triple.partition("-")[0].replace("arm64", "aarch64")


@functools.cache
def target_for(name: str, threads: int) -> Target:
    """The target for a value of the setting TARGET. One that runs here is given this machine's caches."""
    if name in GPUS:
        return GPUS[name]
    triple = loaded_triple(llvm.get_process_triple())
    if name == "host":
        cpu, features = llvm.get_host_cpu_name(), _host_features()
    else:
        wanted, cpu, names = CPUS[name]
        features = dict.fromkeys(names, True)
        if wanted != architecture(triple):
            triple = f"{wanted}-unknown-linux-gnu"
    present = {feature for feature, is_present in features.items() if is_present}
    if name == "host" and not cpu.startswith("znver"):
        present.discard("avx512bf16")  # It has twice the rate of float32 on AMD's Zen, but is slower on Intel's cores.
    is_arm, is_avx512 = architecture(triple) == "aarch64", present >= _AVX512
    vector_bytes = 32 if "avx2" in present else 16
    if is_avx512:
        vector_bytes = 64
        # LLVM's tuning for many of these CPUs prefers half-width registers, which would halve a register tile.
        features = {**features, "prefer-256-bit": False}
    target = Target(
        name,
        triple,
        cpu,
        ",".join(("+" if is_present else "-") + feature for feature, is_present in sorted(features.items())),
        vector_bytes=vector_bytes,
        registers=32 if is_avx512 or is_arm else 16,
        has_fma=is_arm or "fma" in present,
        has_f16c=is_arm or "f16c" in present,
        l1_bytes=DEFAULT_L1_BYTES,
        l2_bytes=DEFAULT_L2_BYTES,
        threads=threads,
        dot_units=dot_units(present, vector_bytes),
        has_ldexp=is_avx512,
        has_poison=True,
    )
    if is_arm:  # As Apple's cores and Neoverse V1 are. Tiles that keep them busy keep narrower cores busy too.
        target = replace(target, multipliers=4, issue_width=8)
    if not runs_here(target):
        return target
    return replace(target, l1_bytes=cache_bytes(1) or DEFAULT_L1_BYTES, l2_bytes=cache_bytes(2) or DEFAULT_L2_BYTES)


@functools.cache
def runs_here(target: Target) -> bool:
    """Whether this machine has every instruction that code for `target` may use."""
    if target.triple != loaded_triple(llvm.get_process_triple()):
        return False
    needed = [feature[1:] for feature in target.features.split(",") if feature.startswith("+")]
    return all(_host_features().get(feature) for feature in needed)


@functools.cache
def _host_features() -> dict[str, bool]:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:
        features = {}  # LLVM cannot list them on every system; the CPU's name still implies them.
    if features.get("amx-tile") and not is_amx_granted():
        features |= dict.fromkeys((name for name in features if name.startswith("amx-")), False)
    return {**features, "neon": True} if architecture(llvm.get_process_triple()) == "aarch64" else features
