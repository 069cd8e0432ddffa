"""Kernels that users write, as array expressions over axes with roles."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from treadle.custom.arrays import View
from treadle.custom.builder import Builder
from treadle.custom.calls import CustomCall, Definition, TensorArgument, with_sizes
from treadle.ir.dimensions import number_of
from treadle.ir.graph import symbols_in
from treadle.ir.ops import Op
from treadle.ir.sharding import own_members
from treadle.lazy.value import Value
from treadle.runtime.devices import target_of
from treadle.runtime.distributed.world import own_rank
from treadle.support.errors import KernelError, TraceError
from treadle.support.settings import settings
from treadle.targets.target import Target
from treadle.tensor.base import TensorBase
from treadle.tensor.device import resolve_device
from treadle.tensor.operands import common_device
from treadle.tensor.size import shown

CACHED_SIGNATURES = 256


def _with_numbers(argument: Any) -> Any:
    """`argument` with the current value of each run-time size in it."""
    if isinstance(argument, TensorArgument):
        return argument._replace(shape=tuple(map(number_of, argument.shape)))
    return with_sizes(argument, number_of)


class CustomKernel:
    """Makes a kernel of a function, as the decorator `@td.custom_kernel`. It then takes and gives tensors.

    The function gets a `Builder`, then a view for each tensor and any other arguments as they are. It returns its
    outputs. It runs once for each signature, and sizes that vary stay symbols in it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._backward: Callable[..., Any] | None = None
        self._traced = functools.lru_cache(CACHED_SIGNATURES)(self._trace)

    def gradient(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        """Decorates `backward(gradient, result, *arguments)`, which gives each tensor argument's gradient, or None."""
        self._backward = backward
        return backward

    def _trace(self, device: str, target: Target, _key: str, /, *arguments: Any, **options: Any) -> CustomCall:
        """Runs the user's function. `_key` only tells entries of the cache apart."""
        builder, title = Builder(target), getattr(self._function, "__name__", "custom")
        views = [
            builder._input(each.shape, each.dtype) if isinstance(each, TensorArgument) else with_sizes(each, shown)
            for each in arguments
        ]
        inputs = list(builder._buffers)
        returned = self._function(builder, *views, **{name: with_sizes(each, shown) for name, each in options.items()})
        outputs = builder._finish(title, returned)
        kernel, sizes = builder._kernel(title, [*outputs, *inputs])
        types = tuple((builder._buffers[storage], storage.dtype, device) for storage in outputs)
        continued = tuple(number for number, each in enumerate(outputs) if builder._needs_zeros(each))
        definition = Definition(self, kernel, continued, returns_tuple=not isinstance(returned, View))
        return CustomCall.of(definition, sizes, types, arguments, options)

    def _call_for(self, device: str, target: Target, signature: tuple[Any, ...], options: dict[str, Any]) -> CustomCall:
        if sizes := symbols_in((signature, *options.values())):
            try:
                # What the function learns of these sizes holds for one trace or one value, so the call is not kept.
                return self._trace(device, target, "", *signature, **options)
            except KernelError as error:
                # Some kernels can be nested only once their sizes are known. Any other is refused again below.
                try:
                    for size in sizes:
                        number_of(size.index)
                except TraceError:
                    raise error from None
            signature = tuple(map(_with_numbers, signature))
            options = {name: _with_numbers(option) for name, option in options.items()}
        # The signature's text is part of the cache's key, since it tells 1 from 1.0 and 0.0 from -0.0.
        return self._traced(device, target, repr((signature, options)), *signature, **options)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if any(isinstance(option, TensorBase) for option in options.values()):
            raise KernelError("a custom kernel takes its tensors as positional arguments.")
        values = [each._value for each in arguments if isinstance(each, TensorBase)]
        device = common_device("a custom kernel", values) if values else resolve_device(None)
        signature = tuple(
            TensorArgument(each._shape, each.dtype) if isinstance(each, TensorBase) else with_sizes(each)
            for each in arguments
        )
        options = {name: with_sizes(option) for name, option in options.items()}
        try:
            hash((*signature, *options.values()))
        except TypeError as error:
            raise KernelError(f"a custom kernel takes tensors and hashable values, such as tuples: {error}.") from None
        first_member, *_ = own_members(device, own_rank()).values()
        target = target_of(first_member, settings())
        call = self._call_for(device, target, signature, options)
        zeros = [Value.constant(0, *call.types[number]) for number in call.continued]
        return call.results(Value.call_results(Op.CUSTOM, [*values, *zeros], call))
