"""What all optimisers share. Their state is tensors, written by `assign`, so jit needs to know nothing of them."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from treadle import ArgumentError, DeviceError, Index, Statistic, Tensor, Variable, atomic, dtypes
from treadle.nn.optim.groups import GroupParameters, OptimizerType, ParameterGroup
from treadle.nn.parameters import untied

Schedule = Callable[[Tensor], Tensor]
"""The learning rate, as a function of the number of steps taken so far (an int32 tensor)."""
LearningRate = float | Tensor | Schedule


def distinct_tensors(caller: str, params: Iterable[Tensor]) -> list[Tensor]:
    """Internal: `params` as a list in which a tied tensor comes once."""
    need = f"{caller} needs a list of tensors, as nn.state.get_parameters gives"
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise ArgumentError(f"{need}, got {type(params).__name__}.")
    tensors = list(params)
    if others := [each for each in tensors if not isinstance(each, Tensor)]:
        raise ArgumentError(f"{need}, got {type(others[0]).__name__}.")
    return untied(tensors)


def _is_trainable(tensor: Tensor) -> bool:
    return tensor.dtype.is_inexact and not isinstance(tensor, Statistic)


@functools.lru_cache(16)
def _places(count: int) -> list[Index]:
    """Each parameter's number. As run-time integers, they let parameters of one shape share a compiled kernel."""
    return [*map(Variable("parameter", 0, max(count - 1, 0)).bind, range(count))]


def beside(other: Tensor, value: Tensor) -> Tensor:
    """Internal: `value` on the device of `other`."""
    return value if value.device == other.device else value.to(other.device)


def widened(x: Tensor) -> Tensor:
    """Internal: the values of `x`, detached and in 32 bits or more."""
    return x.detach().cast(x.dtype.arithmetic)


def as_reals(x: Tensor) -> Tensor:
    """Internal: as in PyTorch, the two parts of a complex number are trained as two real ones."""
    return x.view_as_real() if x.is_complex() else x


def norm(x: Tensor) -> Tensor:
    """Internal: the Euclidean length of all of `x`."""
    return x.square().sum().sqrt()


class Optimizer(metaclass=OptimizerType):
    """The base of the optimisers. It trains each float or complex tensor of `params` unless `requires_grad` is False.

    `lr` is a number, or a function of the step count such as those of `nn.optim.schedules`. Under `jit`, the `lr`
    tensor may be assigned between calls; the other arguments are constants. State is kept in 32 bits or more, and
    `nn.state.get_state_dict` finds all of it.

    `params` may also be a list of groups, as in PyTorch: dicts with "params" and the options that differ for those.
    """

    groups: tuple["Optimizer", ...] = ()
    """An optimiser for each group after the first."""
    _make_group: Callable[[Mapping[str, Any]], "Optimizer"] | None = None
    _group_name: object = None

    def __init__(self, params: Iterable[Tensor], lr: LearningRate, maximize: bool = False) -> None:
        name = type(self).__name__
        tensors = distinct_tensors(name, params)
        self.params = [each for each in tensors if _is_trainable(each)]
        if not self.params and not isinstance(params, GroupParameters):
            raise ArgumentError(
                f"{name} has nothing to train: it needs a float tensor that is not a running statistic."
            )
        for param in self.params:
            if param.requires_grad is not False:
                param.requires_grad = True
        self.buffers = [each for each in tensors if not _is_trainable(each)]
        self.maximize = maximize
        device = self.params[0].device if self.params else None
        self.steps = Tensor(0, device, requires_grad=False)
        """How many steps have been taken."""
        self.skipped = Tensor([0] * len(self.params), device, dtypes.int32, requires_grad=False)
        """In how many steps each parameter had no gradient."""
        self._schedule = lr if callable(lr) else None
        if not (callable(lr) or isinstance(lr, Tensor)):
            self._require_not_negative(lr=lr)
        dtype = dtypes.float64 if any(param.dtype.real is dtypes.float64 for param in self.params) else dtypes.float32
        # Stored under the name of its property, which is the name that it then has in a state dict.
        vars(self)["lr"] = Tensor([0.0], device, dtype, requires_grad=False)
        self._assign_rate(lr(self.steps) if callable(lr) else lr)

    @property
    def lr(self) -> Tensor:
        """The rate of the next step, of shape (1,). Setting it assigns to the tensor, so a jitted step sees that."""
        rate: Tensor = vars(self)["lr"]
        return rate

    @lr.setter
    def lr(self, rate: float | Tensor) -> None:
        if self.groups:
            raise ArgumentError(f"{type(self).__name__} has a rate for each group. Assign param_groups[i]['lr'].")
        self._assign_rate(rate)

    def _assign_rate(self, rate: float | Tensor) -> None:
        self.lr.assign(beside(self.lr, rate.detach()) if isinstance(rate, Tensor) else rate)

    @property
    def _own_params(self) -> list[Tensor]:
        """The parameters of the first group."""
        return self.params[: len(self.params) - sum(len(group.params) for group in self.groups)]

    @property
    def param_groups(self) -> list[ParameterGroup]:
        """For each group, a mapping of "params" and the options. Its "lr" reads as a number, and can be assigned."""
        return [*map(ParameterGroup, (self, *self.groups))]

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Trains these parameters too, from the present step of a schedule. Call `reset` on a step that is jitted."""
        name = type(self).__name__
        if self._make_group is None:
            raise ArgumentError(f"this {name} was made without an argument named params, so it can take no group.")
        group = self._make_group(param_group)
        if len(untied([*self.params, *group.params])) < len(self.params) + len(group.params):
            raise ArgumentError(f"{name} got a parameter, or tied ones, in more than one group.")
        group._start_at(self.steps)  # noqa: SLF001
        self.params, self.groups = [*self.params, *group.params], (*self.groups, group)

    def _start_at(self, steps: Tensor) -> None:
        """Joins a run that has taken `steps` steps, all of which these parameters have skipped."""
        self.steps.assign(beside(self.steps, steps))
        self.skipped += self.steps
        if self._schedule is not None:
            self._assign_rate(self._schedule(self.steps))

    def _require_not_negative(self, **values: float) -> None:
        for name, value in values.items():
            if not value >= 0:
                raise ArgumentError(f"{type(self).__name__} needs {name} to be 0 or more, got {value}.")

    def _zeros(self) -> list[Tensor]:
        return [each.zeros_like(each.dtype.arithmetic, requires_grad=False) for each in map(as_reals, self.params)]

    def _factors(self, updates: Tensor) -> list[Tensor]:
        """What the rule needs to know of each parameter's count of updates, this one included, as vectors."""
        return []

    @abstractmethod
    def _updated(self, number: int, weight: Tensor, gradient: Tensor, lr: Tensor, *factors: Tensor) -> Tensor:
        """The new value of parameter `number`. Advances that parameter's state."""

    @abstractmethod
    def _state(self) -> list[list[Tensor]]:
        """The tensors that `_updated` writes, as lists that are empty or have one for each parameter."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients, or makes them zeros if `set_to_none` is false."""
        for param in self.params:
            param.grad = None if set_to_none or param.grad is None else param.zeros_like()

    @atomic()
    def schedule_step(self) -> list[Tensor]:
        """Writes one step and returns the tensors to compute. A parameter whose `grad` is None stays as it is."""
        self._require_state_beside_params()
        params = self._own_params
        gradients = [param.grad for param in params]
        is_missing = [gradient is None for gradient in gradients]
        if any(is_missing):
            self.skipped += Tensor(is_missing, self.skipped.device)
        self._write_updates(params, gradients)
        written = [*params]
        for kind in self._state():
            # The state of a frozen parameter is left out, so its zeros take no memory.
            written += [each for each, is_idle in zip(kind, is_missing) if not is_idle]
        others = [tensor for group in self.groups for tensor in group.schedule_step()]
        return [*written, *self._count_step(), *self.buffers, *others]

    def _require_state_beside_params(self) -> None:
        for kind in self._state():
            for number, (param, kept) in enumerate(zip(self.params, kind)):
                if kept.device != param.device:
                    raise DeviceError(
                        f"{type(self).__name__} keeps its state on {kept.device}, but parameter {number} is now on "
                        f"{param.device}. Move or shard the parameters before making their optimiser."
                    )

    def _write_updates(self, params: list[Tensor], gradients: list[Tensor | None]) -> None:
        updates = (self.steps + 1 - self.skipped).cast(self.lr.dtype)
        tables = [table.contiguous() for table in self._factors(updates)]
        rate, places = self.lr[0], _places(len(params))
        for number, (param, gradient) in enumerate(zip(params, gradients)):
            if gradient is not None:
                param, gradient = as_reals(param), as_reals(gradient)
                weight, gradient = widened(param), widened(-gradient if self.maximize else gradient)
                scalars = [beside(param, rate), *(beside(param, table)[places[number]] for table in tables)]
                param.assign(self._updated(number, weight, gradient, *(each.cast(weight.dtype) for each in scalars)))

    def _count_step(self) -> list[Tensor]:
        self.steps += 1
        if self._schedule is not None:
            self._assign_rate(self._schedule(self.steps))
        return [self.steps, self.skipped, self.lr]

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Updates the parameters from their gradients. A `closure` is called first, and its result is returned."""
        loss = None if closure is None else closure()
        losses = [loss] if isinstance(loss, Tensor) else []
        Tensor.realize(*self.schedule_step(), *losses)
        return loss


class OptimizerGroup:
    """Several optimisers that step as one, for parameters that need different rules or rates."""

    def __init__(self, *optimizers: Optimizer) -> None:
        for each in optimizers:
            if not hasattr(each, "schedule_step"):
                raise ArgumentError(f"OptimizerGroup needs an optimiser as each argument, got {type(each).__name__}.")
        self.optimizers = optimizers

    def __getitem__(self, index: int) -> Optimizer:
        return self.optimizers[index]

    @property
    def params(self) -> list[Tensor]:
        """The parameters of all the optimisers."""
        return [param for optimizer in self.optimizers for param in optimizer.params]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Calls each optimiser's `zero_grad`."""
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    @atomic()
    def schedule_step(self) -> list[Tensor]:
        """Writes a step of each optimiser and returns the tensors to compute."""
        return [tensor for each in self.optimizers for tensor in each.schedule_step()]

    def step(self) -> None:
        """Updates all the parameters together."""
        Tensor.realize(*self.schedule_step())
