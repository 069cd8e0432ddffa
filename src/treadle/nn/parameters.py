"""Internal: which of a model's tensors are parameters in their own right."""

from collections.abc import Iterable

from treadle import Statistic, Tensor

__all__ = ["Statistic", "untied"]  # Older pickles look for Statistic here.


def untied(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each tensor once, without the views of another of them, whose gradient already includes theirs."""
    listed = {tensor.ancestry[0]: tensor for tensor in tensors}

    def stands_alone(tensor: Tensor) -> bool:
        if not (bases := [listed[key] for key in tensor.ancestry[1:] if key in listed]):
            return True
        # Marking a part of a frozen tensor asks to train just that part.
        return bool(tensor.requires_grad) and tensor.is_leaf and all(base.requires_grad is False for base in bases)

    return [tensor for tensor in listed.values() if stands_alone(tensor)]
