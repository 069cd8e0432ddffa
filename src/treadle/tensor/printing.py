"""The token that keeps prints in order: each print reads `turn` and writes the next one.

To a trace it is a tensor like any other that the function writes, so `jit` and loops pass it on.
"""

from __future__ import annotations

import numpy as np

from treadle.ir.turns import TURN
from treadle.lazy.cell import active_trace
from treadle.lazy.evaluation import compute
from treadle.lazy.value import Value
from treadle.support.buffers import Buffer
from treadle.tensor.base import TensorBase

turn = TensorBase._of(Value.stored(Buffer.of(np.zeros(0, bool), np.dtype(bool)), *TURN))


def make_pending_prints() -> None:
    """Runs the prints, whose results nothing else would ask for. In a trace they are left to the traced call."""
    if active_trace.get() is None:
        compute([turn._value])
