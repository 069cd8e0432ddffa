"""Internal: a mixture of experts, in which each token goes through the few feed-forward networks that it chooses."""

from collections.abc import Callable

from treadle import Index, Size, Tensor, dtypes, nn
from treadle.models.config import Activation
from treadle.models.errors import ModelError

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
SORTED_FROM = 2
"""With this many tokens for each expert on average, tokens are sorted by expert, so that its weights are read once."""


class Router:
    """Chooses each token's experts. Its small weight is never quantised, since a rounding could change the choice."""

    def __init__(self, width: int, experts: int, chosen: int, is_normalised: bool) -> None:
        if chosen > experts:
            raise ModelError(f"num_experts_per_tok is {chosen}, but there are only {experts} experts.")
        self.weight, self.chosen, self.is_normalised = nn.Linear(width, experts).weight, chosen, is_normalised

    def __call__(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The shares of the experts that each token chooses, and their numbers. Both are (tokens, chosen)."""
        shares, choices = tokens.linear(self.weight.T).softmax(-1).topk(self.chosen)
        if self.is_normalised:
            shares = shares / shares.sum(-1, keepdim=True)
        return shares, choices


class Experts:
    """Gated feed-forward networks. Each weight is (experts, outputs, inputs)."""

    gate_proj, up_proj, down_proj = nn.Quantizable(), nn.Quantizable(), nn.Quantizable()

    def __init__(self, count: int, width: int, inner: int, activation: Activation) -> None:
        def initial(inputs: int, outputs: int) -> Tensor:
            return nn.Linear(inputs, count * outputs, bias=False).weight.reshape(count, outputs, inputs).clone()

        self.gate_proj, self.up_proj = initial(width, inner), initial(width, inner)
        self.down_proj = initial(inner, width)
        self.count, self.activation = count, activation

    def _network(self, x: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return product(self.activation(product(x, self.gate_proj)) * product(x, self.up_proj), self.down_proj)

    def __call__(self, tokens: Tensor, choices: Tensor) -> Tensor:
        """What each token (tokens, width) becomes in each of its `choices`: (tokens, chosen, width)."""
        count, chosen = choices.shape
        pairs = count * chosen
        if isinstance(pairs, int | Size) and pairs < SORTED_FROM * self.count:
            numbers, rows = _unchecked(choices, self.count), tokens[:, None, None]
            return self._network(rows, lambda x, weight: x @ weight[numbers].transpose(-2, -1)).squeeze(-2)

        order, places, sizes = _sorted_by_counting(choices.flatten(), self.count)
        rows = tokens[_unchecked(order // chosen, count)]
        rows = self._network(rows, lambda x, weight: x.ragged_dot(weight.transpose(1, 2), sizes))
        return rows[places].unflatten(0, (-1, chosen))


def _sorted_by_counting(choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order that sorts `choices`, the place that each then has, and how many there are of each expert.

    A long `argsort` compiles to a loop, and a loop makes the compiler copy the caches of keys and values first.
    """
    is_own = choices.unsqueeze(1) == Tensor.arange(experts, device=choices.device)
    sizes, count = is_own.sum(0), choices.shape[0]
    starts = sizes.cumsum() - sizes
    places = _unchecked(is_own.where(starts + is_own.cumsum(0) - 1, 0).sum(1), count)
    numbers = Tensor.arange(count, device=choices.device)
    return numbers.zeros_like().index_add(0, places, numbers), places, sizes.cast(dtypes.uint32)


def _unchecked(indices: Tensor, size: Index) -> Tensor:
    """The same indices, in a form that the compiler can prove to be below `size`, so that it checks no bounds.

    A failed check must leave the caches of keys and values as they were, so a check would make the compiler copy them.
    """
    return indices.cast(dtypes.uint64) % size


class MixtureOfExperts:
    def __init__(self, gate: Router, experts: Experts) -> None:
        self.gate, self.experts = gate, experts

    def __call__(self, x: Tensor) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        shares, choices = self.gate(tokens)
        return (self.experts(tokens, choices) * shares.unsqueeze(-1)).sum(1).reshape(x.shape)


def stack_experts(weights: dict[str, Tensor], prefix: str, count: int) -> None:
    """Gives the names and shapes of `Experts` to those of a checkpoint's `weights` that start with `prefix`.

    A file has either a weight for each expert, or one for all in which the gate and up projections are joined. Each
    new weight is computed at once, so that the weights that it replaces are freed before the next is made.
    """
    joined = weights.get(f"{prefix}gate_up_proj")
    if joined is not None and joined.ndim == 3:
        del weights[f"{prefix}gate_up_proj"]
        for projection, half in zip(PROJECTIONS, joined.chunk(2, 1)):
            weights[prefix + projection] = half.clone().realize()
    for projection in PROJECTIONS:
        names = [f"{prefix}{expert}.{projection}.weight" for expert in range(count)]
        if not any(name in weights for name in names):
            continue
        for name in names:
            if name not in weights:
                raise ModelError(f"the model has {count} experts, but its weights lack {name}.")
            if weights[name].shape != weights[names[0]].shape:
                raise ModelError(f"the weights {names[0]} and {name} must have the same shape.")
        weights[prefix + projection] = Tensor.stack(*map(weights.pop, names)).realize()
