"""One WebGPU device. Each batch of kernels is one pass and one submission."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.gpu.dialect import SYMBOL
from treadle.backends.gpu.render import render
from treadle.backends.gpu.wgsl.dialect import WGSL, parameter_words
from treadle.backends.interface import Accelerator, Batch, Dispatch, Geometry, Place
from treadle.backends.webgpu.adapters import INT64, SUBGROUPS, is_software, target_of_adapter, wgpu
from treadle.backends.webgpu.loops import SOFTWARE_ITERATIONS, safe_values
from treadle.kernel.ir.counts import pieces
from treadle.kernel.ir.nest import Nest
from treadle.support.errors import DeviceError
from treadle.support.memory import Array, Memory
from treadle.targets.target import Target

WORD = 4
"""Copies start and end at multiples of this many bytes."""
WIDEST_ELEMENT = 8
"""Bytes. A binding starts and ends at a multiple of this."""
CACHED_BINDINGS = 4096


@dataclass(eq=False)
class Pipeline:
    handle: Any
    layout: Any
    blocks: int
    buffer_bytes: list[int]
    """The most that the kernel may touch of each buffer."""
    safe_values: list[tuple[int, int]]
    """On the software driver, the numbers of some variables, each with the greatest value at which no loop is cut."""


class _Argument(NamedTuple):
    """A place, without the `Memory`, which the cache of bindings must not keep alive."""

    handle: Any
    offset: int
    block_bytes: int


def _whole_words(start: int, nbytes: int) -> tuple[int, int]:
    """The start and the length of the words that hold these bytes."""
    first = start - start % WORD
    return first, pieces(start + nbytes - first, WORD) * WORD


class WebGpuDevice(Accelerator):
    def __init__(self, name: str, adapter: Any) -> None:
        title = f"{adapter.info['device']} ({adapter.info['backend_type']})"
        super().__init__(name, title, target_of_adapter(adapter), None)
        self._limits, self._is_software = adapter.limits, is_software(adapter)
        self._alignment = max(self._limits["min-storage-buffer-offset-alignment"], WIDEST_ELEMENT)
        features = [each for each in (INT64, SUBGROUPS) if each in adapter.features]
        with self._checked():
            self._device = adapter.request_device_sync(required_features=features)
        self._queue, self._bindings = self._device.queue, functools.lru_cache(CACHED_BINDINGS)(self._bind)
        self._blocks: set[Any] = set()
        """Every live handle. Without this, collecting a cycle of tensors would release one on its way to the pool."""

    @property
    def driver(self) -> str:
        return f"{self.target.cpu}, wgpu {wgpu().__version__}"

    @contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except wgpu().GPUOutOfMemoryError as error:
            raise MemoryError(f"{self.name} is out of memory: {error}") from None
        except (wgpu().GPUError, wgpu().GPUPipelineError) as error:
            raise DeviceError(f"{self.name} failed: {error}") from None

    # Memory.

    def _reserve(self, nbytes: int) -> Any:
        if nbytes > self._limits["max-buffer-size"]:
            raise MemoryError(f"Its largest block is {self._limits['max-buffer-size']:,} bytes.")
        with self._checked():
            self._blocks.add(handle := self._device.create_buffer(size=nbytes, usage="STORAGE|COPY_SRC|COPY_DST"))
        return handle

    def _free(self, handle: Any) -> None:
        self._bindings.cache_clear()
        self._blocks.remove(handle)
        handle.destroy()

    def upload(self, to: Place, data: Array) -> None:
        memory, start = to
        first, nbytes = _whole_words(start, len(data))
        if nbytes != len(data):
            is_last = start == first and start + len(data) == memory.nbytes  # What follows is then no tensor's.
            whole = np.zeros(nbytes, np.uint8) if is_last else self.download((memory, first), nbytes)
            whole[start - first :][: len(data)] = data
            data = whole
        with self._checked():
            self._queue.write_buffer(memory.address, first, data)

    def download(self, source: Place, nbytes: int) -> Array:
        first, whole = _whole_words(source[1], nbytes)
        with self._checked():
            data = np.frombuffer(self._queue.read_buffer(source[0].address, first, whole), np.uint8)
        return data[source[1] - first :][:nbytes].copy()

    def copy(self, to: Place, source: Place, nbytes: int) -> None:
        if to[1] + nbytes == to[0].nbytes:
            nbytes += -nbytes % WORD  # Blocks have room to the end of their last word.
        is_aligned = all(each % WORD == 0 for each in (to[1], source[1], nbytes))
        if not is_aligned or to[0] is source[0]:  # WebGPU copies whole words, between different buffers.
            return self.upload(to, self.download(source, nbytes))
        with self._checked():
            encoder = self._device.create_command_encoder()
            encoder.copy_buffer_to_buffer(source[0].address, source[1], to[0].address, to[1], nbytes)
            self._queue.submit([encoder.finish()])

    def synchronize(self) -> None:
        self.download((self.allocate(WORD), 0), WORD)

    # Kernels.

    def _too_long(self) -> DeviceError:
        return DeviceError(
            f"a thread of this kernel may loop over {SOFTWARE_ITERATIONS:,} times, where the software driver "
            f"{self.title} would silently stop. Compute this part on CPU, or in smaller pieces."
        )

    def compile(self, nest: Nest, target: Target) -> bytes:
        """A line of JSON with two fields of the `Pipeline`, and then the source. The driver caches its own build."""
        if len(nest.buffers) > self.target.most_buffers:
            raise DeviceError(
                f"a kernel has {len(nest.buffers)} buffers, and {self.name} takes {self.target.most_buffers}. "
                "Split it into several kernels."
            )
        safe = safe_values(nest, target.most_blocks) if self._is_software else {}
        if safe is None:
            raise self._too_long()
        facts = json.dumps([[each.nbytes for each in nest.buffers], [*safe.items()]])
        return f"{facts}\n{render(nest, target, WGSL)}".encode()

    def load(self, code: bytes, geometry: Geometry) -> Pipeline:
        facts, _, source = code.decode().partition("\n")
        buffer_bytes, safe = json.loads(facts)
        kinds = ["uniform", *["storage"] * len(buffer_bytes)]
        entries = [{"binding": at, "visibility": "COMPUTE", "buffer": {"type": kind}} for at, kind in enumerate(kinds)]
        with self._checked():
            layout = self._device.create_bind_group_layout(entries=entries)
            handle = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self._device.create_shader_module(code=source), "entry_point": SYMBOL},
            )
        return Pipeline(handle, layout, min(geometry.tasks, self.target.most_blocks), buffer_bytes, safe)

    def _binding_of(self, argument: _Argument, needed: int) -> dict[str, Any]:
        """The range of a block to bind, for a kernel that touches at most `needed` bytes of the argument."""
        handle, offset, block_bytes = argument
        most = self._limits["max-storage-buffer-binding-size"]
        # An empty tensor may lie at a block's end.
        start = min(offset - offset % self._alignment, handle.size - self._alignment)
        reach = offset - start + min(needed, block_bytes - offset)
        if reach > most:
            raise DeviceError(
                f"a kernel needs {reach:,} bytes of one tensor, and {self.name} binds {most:,} at most. "
                "Split that tensor, or keep it on CPU."
            )
        return {"buffer": handle, "offset": start, "size": min(handle.size - start, most - most % WIDEST_ELEMENT)}

    def _parameters(self, arguments: Sequence[_Argument], values: Sequence[int]) -> dict[str, Any]:
        """Binding 0, as `wgsl/dialect.py` describes it."""
        given = [*(each.offset % self._alignment for each in arguments), *np.array(values, np.int64).view(np.uint32)]
        words = np.zeros(parameter_words(len(arguments), len(values)), np.uint32)
        words[: len(given)] = given
        return {"buffer": self._device.create_buffer_with_data(data=words, usage="UNIFORM")}

    def _bind(self, code: Pipeline, arguments: tuple[_Argument, ...], values: tuple[int, ...]) -> Any:
        if any(values[number] > most for number, most in code.safe_values):
            raise self._too_long()
        buffers = [*map(self._binding_of, arguments, code.buffer_bytes)]
        resources = [self._parameters(arguments, values), *buffers]
        entries = [{"binding": number, "resource": each} for number, each in enumerate(resources)]
        return self._device.create_bind_group(layout=code.layout, entries=entries)

    def _submit(self, launches: Iterable[tuple[Pipeline, Sequence[Place], Sequence[int]]]) -> None:
        """If one launch is refused, then none has run."""
        with self._checked():
            encoder = self._device.create_command_encoder()
            work = encoder.begin_compute_pass()
            for code, places, values in launches:
                if code.blocks:
                    arguments = tuple(_Argument(memory.address, offset, memory.nbytes) for memory, offset in places)
                    work.set_pipeline(code.handle)
                    work.set_bind_group(0, self._bindings(code, arguments, tuple(values)))
                    work.dispatch_workgroups(code.blocks)
            work.end()
            self._queue.submit([encoder.finish()])

    def launch(self, code: Pipeline, places: Sequence[Place], values: Sequence[int]) -> None:
        self._submit([(code, places, values)])

    def batch(self, steps: Sequence[Dispatch]) -> Batch:
        def run(blocks: Sequence[Memory], values: Sequence[int]) -> None:
            self._submit(
                (code, [(blocks[number], offset) for number, offset in buffers], [values[each] for each in variables])
                for code, buffers, variables in steps
            )

        return run
