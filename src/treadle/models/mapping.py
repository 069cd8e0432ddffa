"""Internal: weights that serve from their file while a thread copies them to memory, which streams faster."""

from pathlib import Path

from treadle import Tensor
from treadle.lazy.evaluation import buffers_of
from treadle.lazy.ownership import hold
from treadle.nn.files import read_tensors, safe_load
from treadle.support.background import Background
from treadle.support.memory import Array, Borrowed, Memory, packed

FEWEST_BYTES = 16 << 20
"""A smaller file is copied in a few milliseconds."""
WIDEST_ELEMENT = 8


def _in_place(parts: list[Array]) -> list[Memory]:
    return [Borrowed(part.copy() if part.ctypes.data % WIDEST_ELEMENT else part) for part in parts]


def load_mapped(path: Path) -> dict[str, Tensor]:
    """As `safe_load`, without the wait. Until the copy is made, the file must not change, nor a weight be exported."""
    if path.stat().st_size < FEWEST_BYTES:
        return safe_load(path)
    tensors = read_tensors(path, _in_place)
    # Nothing overwrites the memory of a value that is held, so the copies cannot be stale.
    held = hold(tensor._value for tensor in tensors.values())
    mapped = [buffer.memory for buffer in buffers_of(held)]

    def move() -> None:
        for buffer, old, new in zip(buffers_of(held), mapped, packed([memory.bytes for memory in mapped])):
            if buffer.memory is old:  # Otherwise it has moved to a GPU.
                buffer.memory = new

    Background(move)  # If there is no room for the copy, the file goes on serving.
    return tensors
