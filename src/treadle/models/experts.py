"""Internal: a mixture of experts, in which each token goes through the few feed-forward networks that it chooses."""

from collections.abc import Callable

from treadle import Size, Tensor, nn
from treadle.models.config import Activation
from treadle.models.errors import ModelError

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
SHARED_FROM = 2
"""From this many tokens for an expert on average, they are sorted so that they share the reading of its weights."""


class Router:
    """Its weight is never quantised: it is small, and an error in it would choose other experts."""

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
        chosen, flat = choices.shape[1], choices.flatten()
        if isinstance(pairs := flat.shape[0], int | Size) and pairs < SHARED_FROM * self.count:
            rows = tokens[:, None, None]
            return self._network(rows, lambda x, weight: x @ weight[choices].transpose(-2, -1)).squeeze(-2)
        order, sizes = flat.argsort(), flat.one_hot(self.count).sum(0)
        rows = self._network(tokens[order // chosen], lambda x, weight: x.ragged_dot(weight.transpose(1, 2), sizes))
        return rows[order.argsort()].unflatten(0, (-1, chosen))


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
    is computed at once, so that the ones that it replaces are freed before the next.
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
