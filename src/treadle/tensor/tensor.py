"""`Tensor`: all the families of methods in one class. Their order is only that of the reference's sections."""

from treadle.support.errors import SettingError
from treadle.support.settings import Context, settings
from treadle.tensor.copying import Copying
from treadle.tensor.dlpack import Sharing
from treadle.tensor.methods.activations import Activations
from treadle.tensor.methods.arithmetic import Arithmetic
from treadle.tensor.methods.assembly import Assembly
from treadle.tensor.methods.attention import Attention
from treadle.tensor.methods.casts import Casts
from treadle.tensor.methods.compaction import Compaction
from treadle.tensor.methods.complex_numbers import ComplexNumbers
from treadle.tensor.methods.convolution import Convolution
from treadle.tensor.methods.creation import Creation
from treadle.tensor.methods.distances import Distances
from treadle.tensor.methods.distinct import Distinct
from treadle.tensor.methods.gradients import Gradients
from treadle.tensor.methods.grids import Grids
from treadle.tensor.methods.indexing import Indexing
from treadle.tensor.methods.layers import Layers
from treadle.tensor.methods.linear_algebra import LinearAlgebra
from treadle.tensor.methods.losses import Losses
from treadle.tensor.methods.maths import Maths
from treadle.tensor.methods.movement import Movement
from treadle.tensor.methods.notation import Notation
from treadle.tensor.methods.pooling import Pooling
from treadle.tensor.methods.products import Products
from treadle.tensor.methods.quantiles import Quantiles
from treadle.tensor.methods.random import Random
from treadle.tensor.methods.reductions import Reductions
from treadle.tensor.methods.resampling import Resampling
from treadle.tensor.methods.routing import Routing
from treadle.tensor.methods.running import Running
from treadle.tensor.methods.sampling import Sampling
from treadle.tensor.methods.scattering import Scatters
from treadle.tensor.methods.sharding import Sharding
from treadle.tensor.methods.sorting import Sorting
from treadle.tensor.methods.special import Special
from treadle.tensor.spellings import accept_spellings
from treadle.tensor.ties import Ties


class _TensorType(type):
    """Makes `Tensor.training` a property of the class, so that assigning to it cannot go unnoticed."""

    @property
    def training(cls) -> bool:
        """Whether training mode is on."""
        return bool(settings().TRAINING)

    @training.setter
    def training(cls, _: bool) -> None:
        raise SettingError("Tensor.training cannot be assigned. Use `with Tensor.train():` or `@Tensor.train()`.")


class Tensor(
    Movement, Assembly, Casts, Arithmetic, Maths, Activations, Reductions, Indexing, Creation, Random, Sampling,
    Products, Layers, Attention, Losses, Sharding, Copying, Sharing, Scatters, Compaction, Resampling, Notation,
    Sorting, Running, Distinct, LinearAlgebra, Convolution, Pooling, Routing, Special, Distances, Quantiles, Grids,
    Gradients, ComplexNumbers, Ties, metaclass=_TensorType,
):  # fmt: skip
    """A lazy array. `Tensor(data)` copies a number, a nested list, bytes or an array.

    Nothing is computed until a value is read or `realize` is called, and that never changes a result.
    """

    __slots__ = ()

    @staticmethod
    def train(mode: bool = True) -> Context:
        """A context or decorator inside which training mode is on, or off if `mode` is false."""
        return Context(TRAINING=int(mode))


accept_spellings(Tensor)
