"""The fields of a DLPack capsule that NumPy cannot read or write for us. The numbers are those of dlpack.h."""

import ctypes

from treadle.support.errors import DTypeError

HOST, CUDA = 1, 2
"""Device types: kDLCPU and kDLCUDA."""
UNSIGNED, BFLOAT = 1, 4
"""Type codes: kDLUInt and kDLBfloat. NumPy knows no bfloat16, which passes through it labelled as uint16."""
LEGACY_STREAM = 1
"""The protocol's name for CUDA's default stream, which ours waits for."""

_VERSIONED = b"dltensor_versioned"
_TENSOR_OFFSETS = {b"dltensor": 0, _VERSIONED: 32}
"""Where the DLTensor lies in what each kind of capsule holds."""
_FLAGS_OFFSET, _READ_ONLY = 24, 1
"""Only a versioned capsule has flags."""

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class Producer:
    """Offers a capsule that has been made already, since `np.from_dlpack` takes no bare one."""

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: object) -> object:
        return self.capsule


def header_of(capsule: object) -> Header:
    """Assigning to a field of the result changes the capsule."""
    for name, offset in _TENSOR_OFFSETS.items():
        if _is_capsule(capsule, name):
            return Header.from_address(_contents(capsule, name) + offset)
    raise DTypeError(f"from_dlpack needs an object with __dlpack__, or an unused capsule, got {capsule!r:.60}.")


def is_read_only(capsule: object) -> bool:
    """NumPy's array would not tell, since NumPy also calls read-only what comes without flags."""
    if not _is_capsule(capsule, _VERSIONED):
        return False
    return bool(ctypes.c_uint64.from_address(_contents(capsule, _VERSIONED) + _FLAGS_OFFSET).value & _READ_ONLY)
