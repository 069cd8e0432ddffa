"""Internal: lets pickles that were written by commit e3792bf load.

A pickle names each class and function by the module that defined it, and many modules of `treadle.tensor` have moved
since. One stand-in module holds all that a pickle can ask of them, and is registered under each of their names.
"""

import sys
import types

from treadle.custom.kernel import CustomKernel
from treadle.lazy.cell import ViewStep
from treadle.tensor.methods.gradients import no_grad
from treadle.tensor.methods.sharding import Placement
from treadle.tensor.tensor import Tensor
from treadle.tracing.grad import grad, value_and_grad
from treadle.tracing.jit import Jit
from treadle.tracing.loops import loop, scan, while_loop
from treadle.tracing.vmap import vmap

FORMER_MODULES = (
    "activations", "arithmetic", "assembly", "convolution", "core", "creation", "custom", "gradients", "indexing",
    "jit", "layers", "linear_algebra", "loops", "losses", "maths", "movement", "notation", "pooling", "random",
    "reductions", "resampling", "scattering", "sharding", "sorting", "state", "vmap",
)  # fmt: skip
FORMER_BASES_OF_TENSOR = (
    "Activations", "Arithmetic", "Assembly", "Casts", "Convolution", "Core", "Creation", "Gradients", "Indexing",
    "Layers", "LinearAlgebra", "Losses", "Maths", "Movement", "Notation", "Pooling", "Random", "Reductions",
    "Resampling", "Scatters", "Sharding", "Sorting",
)  # fmt: skip
"""A method such as `Tensor.relu`, in a list of layers, was pickled as `Activations.relu`."""


def register_former_modules() -> None:
    stand_in = types.ModuleType("treadle.migration.stand_in")
    vars(stand_in).update(
        dict.fromkeys(FORMER_BASES_OF_TENSOR, Tensor),
        CustomKernel=CustomKernel, Jit=Jit, Placement=Placement, View=ViewStep, grad=grad, loop=loop, no_grad=no_grad,
        scan=scan, value_and_grad=value_and_grad, vmap=vmap, while_loop=while_loop,
    )  # fmt: skip
    for name in FORMER_MODULES:
        sys.modules[f"treadle.tensor.{name}"] = stand_in
