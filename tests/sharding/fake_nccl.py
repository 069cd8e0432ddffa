"""A stand-in for the part of nccl4py that Treadle uses. It sums the emulated driver's memory through MPI."""

import ctypes
import importlib.machinery
import sys
import types

import numpy as np


def install(driver, fault=None):
    """Gives the list of the lengths that are summed. `fault` is "start" or "sum", on this rank."""
    from mpi4py import MPI

    lengths = []

    def array(elements):
        interface = elements.__cuda_array_interface__
        nbytes = interface["shape"][0] * np.dtype(interface["typestr"]).itemsize
        start = driver._host_address(interface["data"][0], nbytes)
        return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(start), interface["typestr"])

    class Communicator:
        @classmethod
        def init(cls, nranks, rank, unique_id):
            assert (nranks, rank, unique_id) == (MPI.COMM_WORLD.size, MPI.COMM_WORLD.rank, b"of rank 0")
            if fault == "start":
                raise RuntimeError("duplicate GPU")
            return cls()

        def allreduce(self, sendbuf, recvbuf, op, *, stream):
            sent, received = array(sendbuf), array(recvbuf)

            def run():
                received[:] = MPI.COMM_WORLD.allreduce(sent.copy()) + (fault == "sum")

            assert op == "sum"
            driver._get(stream).append(run)
            lengths.append(len(sent))

    package, core = types.ModuleType("nccl"), types.ModuleType("nccl.core")
    package.__spec__ = importlib.machinery.ModuleSpec("nccl", None)
    core.Communicator, core.SUM = Communicator, "sum"
    core.get_unique_id = lambda: b"of rank %d" % MPI.COMM_WORLD.rank
    sys.modules.update({"nccl": package, "nccl.core": core})
    return lengths
