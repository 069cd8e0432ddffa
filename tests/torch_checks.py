"""Compiles a function with the PyTorch back end, and compares it with eager mode."""

import torch
from torch.utils._pytree import tree_leaves

import treadle as td


def compiled(function, **options):
    """By name, as a user would. Anything that PyTorch would run in Treadle's place is an error."""
    torch._dynamo.reset()
    return torch.compile(function, backend="treadle", **{"fullgraph": True, "options": {"fallback": False}} | options)


def with_gradients(function, *arguments, targets=(), **named):
    """The tensors that it returns, and the gradients of a random combination of those."""
    results = [each for each in tree_leaves(function(*arguments, **named)) if isinstance(each, torch.Tensor)]
    targets = [each for each in (*arguments, *targets) if getattr(each, "requires_grad", False)]
    if not (ends := [each for each in results if each.requires_grad]):
        return results
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(each.shape, generator=generator).to(each.dtype) for each in ends]
    return [*results, *torch.autograd.grad(ends, targets, seeds, allow_unused=True, materialize_grads=True)]


def assert_matches(ours, eager, *arguments, tolerance=2e-5, **named):
    """Errors are relative to the largest element of each tensor, or to 1."""
    targets = [*eager.parameters()] if isinstance(eager, torch.nn.Module) else []
    found, wanted = (with_gradients(each, *arguments, targets=targets, **named) for each in (ours, eager))
    for actual, expected in zip(found, wanted, strict=True):
        largest = max(
            [1, *expected.detach().double().abs().nan_to_num(0, 0).flatten().topk(min(expected.numel(), 1))[0].tolist()]
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * largest * expected.is_floating_point())


def peak_bytes(function):
    """The most that Treadle holds during a call, beyond what it held before."""
    td.counters.reset()
    before = td.counters.live_bytes
    function()
    return td.counters.peak_bytes - before


def saved_bytes(function):
    """Of the distinct storages that its backward pass keeps."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = function()
    assert result.requires_grad
    return sum(storages.values())
