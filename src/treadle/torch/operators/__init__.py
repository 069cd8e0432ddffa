"""Internal: ATen's operators, by family. Importing a family adds it to the table."""

from treadle.torch.operators import (  # noqa: F401
    activations,
    assembly,
    attention,
    complex,
    convolution,
    creation,
    elementwise,
    indexing,
    norms,
    pooling,
    products,
    reductions,
    sorting,
    spectra,
    views,
)
