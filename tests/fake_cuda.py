"""A stand-in for NVIDIA's driver that runs the generated CUDA C on the CPU.

It takes the real bindings' enums and structs, and is as strict as the driver's documents allow. Queued work runs only
when it is waited for, and device memory cannot be read from the host, so a missing wait or download shows.
"""

import collections
import contextlib
import ctypes
import functools
import itertools
import re
import threading
import time

import numpy as np
import pytest
from cuda.bindings import driver as real
from emulation import compiled

from treadle import Context
from treadle.backends.cuda import driver, nvrtc
from treadle.runtime import compiling, devices, families

TAG = 1 << 56
"""Added to a host address to make a device's, which no host code can follow."""
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "MULTIPROCESSOR_COUNT": 4, "L2_CACHE_SIZE": 50 << 20,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
}  # fmt: skip
WITHOUT_CONTEXT = re.compile("cuInit|cuDriver|cuDevice|cuCtx[GS]etCurrent")
BODIES_OFFSET = 16
"""Of `phGraph_out` in `CUDA_CONDITIONAL_NODE_PARAMS`. The driver fills it in, and the bindings cannot."""
SET_CONDITIONAL = 'extern "C" void cudaGraphSetConditional(unsigned long long at, unsigned x) { *(unsigned*)at = x; }'
"""A conditional handle is the address of its value."""
_handles = itertools.count(0x1000)


class Failure(Exception):
    """Ends a call with the status that it names."""


class Graph:
    def __init__(self):
        self.nodes, self.conditions = {}, {}
        """A node is a kernel's launch, or the condition and the body of a loop."""

    def launches(self):
        """Those in its loops too, by their nodes."""
        found = {}
        for handle, node in self.nodes.items():
            found |= {handle: node} if callable(node) else node[1].launches()
        return found

    def run(self, launches):
        for handle, node in self.nodes.items():
            if callable(node):
                launches[handle]()
                continue
            condition, body = node
            while condition.value:
                assert condition.value == 1, "a conditional handle was never set"
                body.run(launches)
            condition.value = 0xBAD


class Driver:
    CUdevice_attribute, CUfunction_attribute = real.CUdevice_attribute, real.CUfunction_attribute
    CUDA_KERNEL_NODE_PARAMS, CUgraphNodeParams = real.CUDA_KERNEL_NODE_PARAMS, real.CUgraphNodeParams
    CUgraphNodeType, CUgraphConditionalNodeType = real.CUgraphNodeType, real.CUgraphConditionalNodeType

    def __init__(self, count=2, free_bytes=64 << 20):
        self.count, self.free_bytes, self.attributes = count, free_bytes, dict(ATTRIBUTES)
        self.calls, self.failures, self.objects, self.blocks = collections.Counter(), {}, {}, {}
        self._current, self.version = threading.local(), 13000
        self.sources, self.edit = [], lambda source: source
        self.before = {}
        """For some of the driver's functions, what happens as each is called."""
        self.taken = set()
        """The GPUs that another process has to itself."""

    def __getattr__(self, name):
        assert hasattr(real, name)
        body = object.__getattribute__(self, f"_{name}")

        def call(*arguments):
            self.calls[name] += 1
            if name in self.before:
                self.before[name]()
            try:
                if name in self.failures:
                    raise Failure(self.failures[name])
                if not WITHOUT_CONTEXT.match(name) and not int(self._cuCtxGetCurrent()):
                    raise Failure("INVALID_CONTEXT")
                result = body(*arguments)
            except Failure as failure:
                return getattr(real.CUresult, f"CUDA_ERROR_{failure}"), None
            return (real.CUresult.CUDA_SUCCESS,) + (() if result is None else (result,))

        return call

    def queued(self):
        """How much work has not run yet."""
        return sum(len(value) for _, value in self.objects.values() if isinstance(value, collections.deque))

    def _new(self, kind, value):
        self.objects[handle := next(_handles)] = self._current.context, value
        return kind(handle)

    def _get(self, handle):
        context, value = self.objects.get(int(handle), (None, None))
        if context != self._current.context:
            raise Failure("INVALID_HANDLE")
        return value

    def _destroy(self, handle):
        self._get(handle)
        del self.objects[int(handle)]

    _cuModuleUnload = _cuGraphDestroy = _cuGraphExecDestroy = _destroy

    def _host_address(self, address, nbytes=0):
        for start, (context, _, size) in self.blocks.items():
            if context == self._current.context and start <= address and address + nbytes <= start + size:
                return address - TAG
        raise Failure("ILLEGAL_ADDRESS")

    def _cuInit(self, flags):
        if not self.count:
            raise Failure("NO_DEVICE")

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetCount(self):
        return self.count

    def _cuDeviceGet(self, number):
        return real.CUdevice(number)

    def _cuDeviceGetName(self, length, device):
        return b"Emulated GPU".ljust(length, b"\0")

    def _cuDeviceTotalMem(self, device):
        return 1 << 30

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDevicePrimaryCtxRetain(self, device):
        if int(device) in self.taken:
            raise Failure("DEVICE_UNAVAILABLE")
        return real.CUcontext(int(device) + 1)

    def _cuCtxGetCurrent(self):
        return real.CUcontext(getattr(self._current, "context", 0))

    def _cuCtxSetCurrent(self, context):
        self._current.context = int(context)

    def _cuStreamCreate(self, flags):
        return self._new(real.CUstream, collections.deque())

    def _cuStreamSynchronize(self, stream):
        queue = self._get(stream)
        while queue:
            queue.popleft()()

    def _cuEventCreate(self, flags):
        return self._new(real.CUevent, {})

    def _cuEventRecord(self, event, stream):
        (state := self._get(event)).update(stream=stream, time=None)
        self._get(stream).append(lambda: state.update(time=time.perf_counter()))

    def _cuEventSynchronize(self, event):
        state = self._get(event)
        while state["time"] is None:
            self._get(state["stream"]).popleft()()

    def _cuEventElapsedTime(self, start, end):
        return (self._get(end)["time"] - self._get(start)["time"]) * 1e3

    def _cuMemHostAlloc(self, nbytes, flags):
        self._new(int, block := np.empty(nbytes, np.uint8))
        return block.ctypes.data

    def _cuMemAlloc(self, nbytes):
        if not 0 < nbytes <= self.free_bytes:
            raise Failure("OUT_OF_MEMORY" if nbytes else "INVALID_VALUE")
        self.free_bytes -= nbytes
        block = np.full(nbytes + 256, 0xFF, np.uint8)
        address = TAG + block.ctypes.data + -block.ctypes.data % 256
        self.blocks[address] = self._current.context, block, nbytes
        return real.CUdeviceptr(address)

    def _cuMemFree(self, address):
        self.free_bytes += self.blocks.pop(address)[2]

    def _move(self, to, source, nbytes, stream):
        self._get(stream).append(lambda: ctypes.memmove(to, source, nbytes))

    def _cuMemcpyHtoDAsync(self, to, source, nbytes, stream):
        self._move(self._host_address(to, nbytes), source, nbytes, stream)

    def _cuMemcpyDtoHAsync(self, to, source, nbytes, stream):
        self._move(to, self._host_address(source, nbytes), nbytes, stream)

    def _cuMemcpyDtoDAsync(self, to, source, nbytes, stream):
        self._move(self._host_address(to, nbytes), self._host_address(source, nbytes), nbytes, stream)

    def _cuModuleLoadData(self, image):
        self.sources.append(source := image.decode())
        return self._new(real.CUmodule, self.edit(source) + SET_CONDITIONAL * ("cudaGraphSetConditional" in source))

    def _cuModuleGetFunction(self, module, name):
        source = self._get(module)
        parameters = re.search(rf"{name.decode()}\((.*?)\)", source)[1].split(",")
        kernel = {"source": source, "pointers": ["*" in each for each in parameters], "shared": 48 << 10}
        return self._new(real.CUfunction, kernel | {"module": module})

    def _cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        self._get(function)["shared"] = value

    def _bound(self, function, grid, block, shared_bytes, parameters):
        """The arguments are read now, and the kernel runs later."""
        kernel = self._get(function)
        if grid[1:] + block[1:] != (1,) * 4 or not (0 < grid[0] < 1 << 31 and 0 < block[0] <= 1024):
            raise Failure("INVALID_VALUE")
        if shared_bytes > kernel["shared"]:
            raise Failure("INVALID_VALUE")
        places = (ctypes.c_void_p * len(kernel["pointers"])).from_address(parameters)
        values = [ctypes.c_int64.from_address(place).value for place in places]
        pairs = zip(values, kernel["pointers"])
        arguments = [self._host_address(each) if is_pointer and each else each for each, is_pointer in pairs]

        def run():
            self._get(kernel["module"])
            compiled(kernel["source"])(grid[0], block[0], shared_bytes, arguments)

        return run

    def _cuLaunchKernel(self, function, *rest):
        *sizes, shared_bytes, stream, parameters, _ = rest
        self._get(stream).append(self._bound(function, tuple(sizes[:3]), tuple(sizes[3:]), shared_bytes, parameters))

    def _node(self, launch):
        grid, block = (tuple(getattr(launch, f"{kind}Dim{each}") for each in "XYZ") for kind in ("grid", "block"))
        return self._bound(launch.func, grid, block, launch.sharedMemBytes, int(launch.kernelParams))

    def _cuGraphCreate(self, flags):
        return self._new(real.CUgraph, Graph())

    def _append(self, graph, before, count, node):
        nodes = self._get(graph).nodes
        assert [*map(int, before)] == list(nodes)[-1:] and count == len(before), "only chains are emulated"
        nodes[handle := next(_handles)] = node
        return real.CUgraphNode(handle)

    def _cuGraphAddKernelNode(self, graph, before, count, launch):
        return self._append(graph, before, count, self._node(launch))

    def _cuGraphConditionalHandleCreate(self, graph, context, default, flags):
        assert int(context) == self._current.context and not flags
        condition = ctypes.c_uint32(0xBAD)  # Without a default, its value is undefined until a kernel sets it.
        self._get(graph).conditions[ctypes.addressof(condition)] = condition
        return real.CUgraphConditionalHandle(ctypes.addressof(condition))

    def _cuGraphAddNode(self, graph, before, edges, count, parameters):
        loop = parameters.conditional
        assert parameters.type == real.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL and not edges
        assert loop.type == real.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        condition = self._get(graph).conditions.pop(int(loop.handle), None)  # A handle serves one node.
        if condition is None or loop.size != 1 or int(loop.ctx) != self._current.context:
            raise Failure("INVALID_VALUE")
        handle = self._new(int, body := Graph())
        body.handles = (ctypes.c_uint64 * 1)(handle)
        ctypes.c_uint64.from_address(loop.getPtr() + BODIES_OFFSET).value = ctypes.addressof(body.handles)
        return self._append(graph, before, count, (condition, body))

    def _cuGraphInstantiate(self, graph, flags):
        if self._get(graph).conditions:
            raise Failure("INVALID_VALUE")
        return self._new(real.CUgraphExec, (graph, self._get(graph).launches()))

    def _cuGraphExecKernelNodeSetParams(self, executable, node, launch):
        graph, launches = self._get(executable)
        assert int(node) in launches and self._get(graph)
        launches[int(node)] = self._node(launch)

    def _cuGraphLaunch(self, executable, stream):
        graph, launches = self._get(executable)
        self._get(stream).append(functools.partial(self._get(graph).run, dict(launches)))


@contextlib.contextmanager
def installed(cache, **options):
    """Its "machine code" is the source, so it needs a cache folder of its own."""
    fake = Driver(**options)
    with pytest.MonkeyPatch.context() as patch, Context(CACHE_DIR=cache):
        patch.setattr(driver, "bindings", lambda: fake)
        patch.setattr(nvrtc, "compile_cubin", lambda source, architecture: source.encode())
        before = dict(devices.opened)
        try:
            _forget({name: each for name, each in before.items() if name.startswith("CL")})
            yield fake
        finally:
            _forget(before | {name: each for name, each in devices.opened.items() if name.startswith("CL")})


def _forget(kept):
    devices.opened.clear()
    devices.opened.update(kept)
    devices.default_device.cache_clear()
    compiling.compile_graph.cache_clear()
    families.forget_families()
