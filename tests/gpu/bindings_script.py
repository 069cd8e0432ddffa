"""Runs a program through the real cuda-bindings, with a `libcuda.so.1` that passes each call on to the fake driver.

It needs a process of its own, since a library cannot be unloaded.
"""

import ctypes
import gc
import tempfile
import traceback

import fake_cuda
import pytest
from cuda.bindings import driver as real
from emulation import library
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import Tensor
from treadle.backends.cuda import nvrtc

SOURCE = """extern "C" {
void* (*find)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  *function = find(name);
  return 0;
}
}"""
# From cuda.h. A letter for each argument, in upper case for a result: int, 64-bit word, float, string, attribute of a
# device, attribute of a function, list of nodes, a kernel node's parameters, and any node's.
SIGNATURES = {
    "cuInit": "i", "cuDeviceGetCount": "I", "cuDeviceGet": "Ii", "cuDeviceGetName": "Sii", "cuDeviceTotalMem": "Wi",
    "cuDeviceGetAttribute": "Idi", "cuDevicePrimaryCtxRetain": "Wi", "cuCtxSetCurrent": "w", "cuStreamCreate": "Wi",
    "cuStreamSynchronize": "w", "cuEventCreate": "Wi", "cuEventRecord": "ww", "cuEventSynchronize": "w",
    "cuEventElapsedTime": "Fww", "cuMemHostAlloc": "Wwi", "cuMemAlloc": "Ww", "cuMemFree": "w",
    "cuMemcpyHtoDAsync": "wwww", "cuMemcpyDtoHAsync": "wwww", "cuMemcpyDtoDAsync": "wwww", "cuModuleLoadData": "Ws",
    "cuModuleGetFunction": "Wws", "cuModuleUnload": "w", "cuFuncSetAttribute": "wai", "cuLaunchKernel": "wiiiiiiiwww",
    "cuGraphCreate": "Wi", "cuGraphAddKernelNode": "Wwlwp", "cuGraphInstantiateWithFlags": "Www",
    "cuGraphExecKernelNodeSetParams": "wwp", "cuGraphLaunch": "ww", "cuGraphDestroy": "w", "cuGraphExecDestroy": "w",
    "cuDriverGetVersion": "I", "cuCtxGetCurrent": "W", "cuGraphConditionalHandleCreate": "Wwwii",
    "cuGraphAddNode": "Wwlwwn",
}  # fmt: skip
DECODERS = {
    "s": ctypes.string_at,
    "d": real.CUdevice_attribute,
    "a": real.CUfunction_attribute,
    "l": lambda address: [ctypes.c_uint64.from_address(address).value] if address else [],
    "p": lambda address: real.CUDA_KERNEL_NODE_PARAMS(_ptr=address),
    "n": lambda address: real.CUgraphNodeParams(_ptr=address),
}
RESULTS = {"I": ctypes.c_int32, "W": ctypes.c_uint64, "F": ctypes.c_float}


def entry_point(fake, name, letters):
    @ctypes.CFUNCTYPE(ctypes.c_int, *(ctypes.c_int32 if each in "ida" else ctypes.c_uint64 for each in letters))
    def entry(*words):
        try:
            arguments = [DECODERS.get(each, int)(word) for each, word in zip(letters, words) if each.islower()]
            status, *results = getattr(fake, name.removesuffix("WithFlags"))(*arguments)
            if letters[0] == "S":
                ctypes.memmove(words[0], results[0], len(results[0]))
            elif letters[0] in RESULTS and not status:
                RESULTS[letters[0]].from_address(words[0]).value = (float if letters[0] == "F" else int)(results[0])
            return int(status)
        except Exception:
            traceback.print_exc()
            return int(real.CUresult.CUDA_ERROR_UNKNOWN)

    return entry


def program(fake):
    assert td.Device.DEFAULT == "CUDA"
    step = td.jit(lambda x: ((x * 2).contiguous() * 2).contiguous() * 2)
    results = [step(Tensor([each, 1.0])) for each in (0.0, 1.0, 2.0)]
    assert [each.tolist() for each in results] == [[0, 8], [8, 8], [16, 8]]
    with td.Context(DEBUG=2):
        assert (results[1] * 2).tolist() == [16, 16]
    assert td.from_dlpack(results[2].__dlpack__(copy=True)).tolist() == [16, 8]
    with pytest.raises(MemoryError, match="CUDA is out of memory"):
        (results[0].expand(1 << 24, 2) * 2).realize()
    a, b, c = (normal(*shape) for shape in ((16, 8), (8, 128), (128, 1024)))
    with td.Context(PCONTIG=2):  # This tile takes over 64 KiB of shared memory.
        chain = (Tensor(a) @ Tensor(b) @ Tensor(c)).contiguous(opts=[td.Opt(td.OptOps.DEMOTE, 0, 16)])
        assert_close(chain, a @ b @ c, atol=1e-3)
    assert td.loop(3, lambda i: results[2][Tensor([1])] * i).tolist() == [[0], [8], [16]]
    del step
    td.runtime.compiling.compile_graph.cache_clear()
    td.runtime.kernels._kernel_on.cache_clear()
    td.runtime.families.forget_families()
    gc.collect()
    td.Device["CUDA"].synchronize()
    print(*sorted({name.removesuffix("WithFlags") for name in SIGNATURES} - {*fake.calls}), end="")


def main():
    fake = fake_cuda.Driver()
    entries = {name.encode(): entry_point(fake, name, letters) for name, letters in SIGNATURES.items()}
    find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(
        lambda name: ctypes.cast(entries.get(name), ctypes.c_void_p).value
    )
    stand_in = ctypes.CDLL(library(SOURCE, "-Wl,-soname,libcuda.so.1"))
    ctypes.c_void_p.in_dll(stand_in, "find").value = ctypes.cast(find, ctypes.c_void_p).value
    nvrtc.compile_cubin = lambda source, architecture: source.encode()
    with tempfile.TemporaryDirectory() as cache, td.Context(CACHE_DIR=cache):
        program(fake)


if __name__ == "__main__":
    main()
