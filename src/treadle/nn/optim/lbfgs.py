"""L-BFGS. Its decisions are taken on the host, and its work on vectors is jitted."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from treadle import ArgumentError, Context, DTypeError, GradientError, Index, Tensor, Variable, autocast, jit, scan
from treadle.nn.optim.base import LearningRate, Optimizer, as_reals, beside
from treadle.nn.optim.line_search import Point, WolfeSearch

LEAST_CURVATURE = 1e-10
"""A pair with less would make the estimate of the inverse Hessian all but singular, and is left out."""
RESOLUTION = 1e-9
"""The line search tells no two points apart whose parameters all differ by less."""


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum()


class LBFGS(Optimizer):
    """Limited-memory BFGS, as PyTorch has it: `optimizer.step(closure)` makes up to `max_iter` iterations.

    `closure` calls `zero_grad`, computes the loss, calls `backward` and returns the loss. Jit that, and not the step,
    which reads values. `line_search_fn` is None or "strong_wolfe". The state is 2 * `history_size` copies of the
    parameters.
    """

    def __init__(
        self, params: Iterable[Tensor], lr: LearningRate = 1.0, max_iter: int = 20, max_eval: int | None = None,
        tolerance_grad: float = 1e-7, tolerance_change: float = 1e-9, history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:  # fmt: skip
        if line_search_fn not in (None, "strong_wolfe"):
            raise ArgumentError(f"LBFGS needs line_search_fn to be None or 'strong_wolfe', got {line_search_fn!r}.")
        if history_size < 1:
            raise ArgumentError(f"LBFGS needs a history_size of 1 or more, got {history_size}.")
        self._require_not_negative(max_iter=max_iter)
        super().__init__(params, lr)
        self.max_iter = max_iter
        self.max_eval = max_iter * 5 // 4 if max_eval is None else max_eval
        self.tolerance_grad, self.tolerance_change = tolerance_grad, tolerance_change
        self.history_size, self.line_search_fn = history_size, line_search_fn
        size = sum(as_reals(param).numel() for param in self.params)
        zeros = functools.partial(Tensor.zeros, dtype=self.lr.dtype, device=self.lr.device, requires_grad=False)
        self.iterations, self.pairs = self.steps.clone(), self.steps.clone()
        """How many iterations there have been, and how many of them have entered the history."""
        self.moves, self.changes = zeros(history_size, size), zeros(history_size, size)
        """How the parameters moved, and how the gradient changed with them. Pair n lies in row n % history_size."""
        self.curvatures = zeros(history_size)
        """The product of the two vectors of each pair."""
        self.last_move, self.last_gradient = zeros(size), zeros(size)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        raise ArgumentError("LBFGS takes one group of parameters, since it moves them all along one line.")

    def schedule_step(self) -> list[Tensor]:
        raise ArgumentError("LBFGS computes the loss several times in a step, so it needs step(closure).")

    def _state(self) -> list[list[Tensor]]:
        return []

    def _updated(self, number: int, weight: Tensor, gradient: Tensor, lr: Tensor, *factors: Tensor) -> Tensor:
        """`gradient` is this parameter's part of the direction."""
        return weight + lr * gradient

    def _joined(self, tensors: Iterable[Tensor]) -> Tensor:
        return Tensor.cat(*(beside(self.lr, as_reals(each.detach())).flatten().cast(self.lr.dtype) for each in tensors))

    @jit
    def _position(self) -> Tensor:
        return self._joined(self.params)

    @jit
    def _gradient(self) -> Tensor:
        return self._joined(param.zeros_like() if param.grad is None else param.grad for param in self.params)

    @jit
    def _move(self, origin: Tensor, direction: Tensor, distance: Tensor) -> None:
        params = [*map(as_reals, self.params)]
        sizes = [param.numel() for param in params]
        for number, (param, start, part) in enumerate(zip(params, origin.split(sizes), direction.split(sizes))):
            param.assign(beside(param, self._updated(number, start, part, distance)).reshape(param.shape))

    @jit
    def _remember(self, gradient: Tensor, row: Index) -> None:
        change = gradient - self.last_gradient
        self.moves[row], self.changes[row] = self.last_move, change
        self.curvatures[row] = _dot(self.last_move, change)
        self.pairs += 1

    @jit
    @autocast(None)
    def _direction(self, gradient: Tensor, count: Index) -> Tensor:
        """The estimate of the inverse Hessian from the last `count` pairs, times the negated gradient."""
        rows = (self.pairs - 1 - Tensor.arange(count, device=self.pairs.device)) % self.history_size

        def remove(vector: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
            share = _dot(self.moves[row], vector) / self.curvatures[row]
            return vector - share * self.changes[row], share

        def restore(vector: Tensor, given: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
            row, share = given
            return vector + (share - _dot(self.changes[row], vector) / self.curvatures[row]) * self.moves[row], None

        rest, shares = scan(remove, -gradient, rows)
        scale = self.curvatures[rows[0]] / self.changes[rows[0]].square().sum()
        direction: Tensor = scan(restore, rest * scale, (rows, shares), reverse=True)[0]
        return direction

    def _next_direction(self, gradient: Tensor) -> Tensor:
        size = self.history_size
        if _dot(self.last_move, gradient - self.last_gradient).item() > LEAST_CURVATURE:
            self._remember(gradient, Variable("row", 0, size - 1).bind(self.pairs.item() % size))
        count = min(self.pairs.item(), size)
        return self._direction(gradient, Variable("count", 1, size).bind(count)) if count else -gradient

    def _number(self, value: float) -> Tensor:
        return Tensor(value, self.lr.device, self.lr.dtype)

    def _evaluated(self, closure: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """The loss and the gradient, which are computed together."""
        with Context(NO_GRAD=0):
            loss = closure()
        if not isinstance(loss, Tensor):
            raise DTypeError(f"LBFGS needs a closure that returns the loss as a tensor, got {type(loss).__name__}.")
        gradients = [param.grad for param in self.params if param.grad is not None]
        if not gradients and loss.requires_grad:
            raise GradientError("no parameter of LBFGS has a gradient. Its closure must call backward on the loss.")
        loss.realize(*gradients)
        return loss, self._gradient()

    def _iterate(self, closure: Callable[[], Tensor], loss: float, gradient: Tensor) -> None:
        evaluations = 1

        def point_at(origin: Tensor, direction: Tensor, distance: float) -> Point:
            nonlocal evaluations
            evaluations += 1
            self._move(origin, direction, self._number(distance))
            try:
                loss, gradient = self._evaluated(closure)
            except BaseException:
                # The point was only a trial, and the next step could not start where the closure fails.
                self._move(origin, direction.zeros_like(), self._number(0))
                self.last_move.assign(0)
                raise
            return Point(distance, loss.item(), _dot(gradient, direction).item(), gradient)

        for remaining in reversed(range(self.max_iter)):
            if gradient.abs().max().item() <= self.tolerance_grad:
                return
            direction, distance = self._next_direction(gradient), self.lr.item()
            if self.iterations.item() == 0:
                distance /= max(gradient.abs().sum().item(), 1)
            self.iterations += 1
            self.last_gradient.assign(gradient)
            self.last_move.assign(direction * self._number(distance))
            start = Point(0, loss, _dot(gradient, direction).item(), gradient)
            if start.slope > -self.tolerance_change:
                return
            origin, longest = self._position(), direction.abs().max().item()
            evaluate = functools.partial(point_at, origin, direction)
            if self.line_search_fn:
                resolution = RESOLUTION / longest if longest else math.inf
                end = WolfeSearch(evaluate, start, resolution, self.max_eval - evaluations).run(distance)
                self._move(origin, direction, self._number(end.distance))
                self.last_move.assign(direction * self._number(end.distance))
            elif remaining:
                end = evaluate(distance)
            else:
                return self._move(origin, direction, self._number(distance))
            has_barely_moved = longest * end.distance <= self.tolerance_change
            has_barely_improved = abs(end.loss - loss) < self.tolerance_change
            if has_barely_moved or has_barely_improved or evaluations >= self.max_eval:
                return
            loss, gradient = end.loss, end.gradient

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:
        """Updates the parameters, and returns the loss from before that."""
        if not callable(closure):
            raise ArgumentError("LBFGS computes the loss several times in a step, so it needs step(closure).")
        loss, gradient = self._evaluated(closure)
        self._iterate(closure, loss.item(), gradient)
        Tensor.realize(*self._count_step(), self.iterations, self.last_move, self.last_gradient)
        return loss
