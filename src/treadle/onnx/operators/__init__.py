"""Internal: the operators, a family to a file. One that is not here expands into the body that its schema gives."""

from treadle.onnx.operators import (  # noqa: F401
    activations,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    linear,
    losses,
    norms,
    quantisation,
    recurrent,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    shapes,
    spectra,
)
