"""PyTorch's own operator samples (`op_db`), compiled with no fallback and compared with eager mode.

    python tests/torch_samples.py [--samples N] [--dtype D] [--dynamic] [--shard I/N] [--verbose] [PATTERN]

prints each operator that does not pass, and fails if one is wrong or under 90% pass. An operator counts if the back end
`aot_eager` compiles its samples whole and agrees with eager mode. Results are compared with their gradients. Those of
random and uninitialised tensors are compared by shape and dtype alone.
"""

import argparse
import collections
import functools
import random
import re
import sys
import traceback
import warnings

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from treadle.torch import UnsupportedError, backend

TOLERANCES = {torch.float64: 1e-7, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.complex128: 1e-7}
FLOAT32_TOLERANCE = 2e-5
"""Relative to an element, plus as much of the result's typical size, since a sum's terms may cancel."""
UNINITIALISED = re.compile(r"(new_)?empty.*|resize_.*")
ANY_OF_EQUALS = ("topk", "kthvalue", "mode")
"""PyTorch leaves open which of several equal values these pick, and so their positions and gradients."""


class Mismatch(AssertionError):
    pass


@functools.cache
def operators(dtype=torch.float32):
    from torch.testing._internal import common_methods_invocations as database

    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # Seeding cannot be compiled.
    return {op.full_name: op for op in database.op_db if dtype in op.supported_dtypes("cpu")}


def samples_of(op, dtype, most=None, seed=0):
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    # Not `sample_inputs`, which spends most of its time searching the stack for the test that called it.
    for seeding in (torch.manual_seed, np.random.seed, random.seed):
        seeding(seed)
    samples = list(op.sample_inputs_func(op, "cpu", dtype, differentiable))
    return samples if most is None or len(samples) <= most else random.Random(seed).sample(samples, most)


def _copy(tensor, dtype=None):
    if tensor.layout != torch.strided:
        return tensor
    whole = tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    whole = whole.to(dtype) if dtype and tensor.is_floating_point() else whole.clone()
    copy = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
    return copy.requires_grad_(tensor.requires_grad)


def _unsigned(name, results):
    """Eigenvectors and singular vectors have arbitrary signs, and those beyond the shorter side are any basis.

    So what is compared is their magnitudes, their orthogonality, and the matrix that they give back.
    """
    if name == "linalg.eigh":
        values, left = results
        right = left
    elif name in ("svd", "linalg.svd"):
        left, values, right = results
        right = right if name == "svd" else right.mT
    else:
        return results
    first, second = left[..., : values.shape[-1]], right[..., : values.shape[-1]]
    product = first * values.unsqueeze(-2) @ second.mT
    return values, first.abs(), second.abs(), left.mT @ left, right.mT @ right, product


def run(op, sample, compile=lambda function: function, dtype=None):
    """The results, the inputs as they were left, and the gradients; and whether random numbers were drawn."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = {at: _copy(each, dtype) for at, each in enumerate(leaves) if isinstance(each, torch.Tensor)}
    first, args, kwargs = tree_unflatten([tensors.get(at, each) for at, each in enumerate(leaves)], structure)

    def function():
        return op.op(first, *args, **kwargs)

    before = torch.manual_seed(0).get_state()
    results = compile(function)()
    is_random = not torch.equal(before, torch.get_rng_state())
    found = [*tree_leaves(_unsigned(op.name, results)), *tensors.values()]
    targets = [each for each in tensors.values() if each.requires_grad]
    ends = tree_leaves(sample.output_process_fn_grad(results)) if targets else []
    if ends := [each for each in ends if isinstance(each, torch.Tensor) and each.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(each.shape, generator=generator).to(each.dtype) for each in ends]
        found += torch.autograd.grad(ends, targets, seeds, allow_unused=True, materialize_grads=True)
    return found, is_random


def _compiler(name, dynamic):
    def compile(function):
        torch._dynamo.reset_code(function.__code__)
        options = {"options": {"fallback": False}} if name is backend else {}
        return torch.compile(function, backend=name, fullgraph=True, dynamic=dynamic, **options)

    return compile


def _assert_close(actual, expected, exact):
    if not isinstance(expected, torch.Tensor) or not (expected.is_floating_point() or expected.is_complex()):
        return torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    tolerance = TOLERANCES.get(expected.dtype, FLOAT32_TOLERANCE)
    typical = expected.detach().to_dense().abs().double().nan_to_num(0, 0, 0).flatten()
    typical = max(typical.median().item() if typical.numel() else 0, 0.1)
    try:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
    except AssertionError:
        # An ill-conditioned result may be as far from the exact one as a few times eager mode's own error.
        if (truth := exact()) is None or actual.dtype != expected.dtype or truth.shape != expected.shape:
            raise
        own_error = (expected - truth).abs().nan_to_num(0, 0, 0).max().item()
        allowed = tolerance * typical + 8 * own_error
        torch.testing.assert_close(actual, truth, rtol=tolerance, atol=allowed, equal_nan=True, check_dtype=False)


def check(op, sample, name=backend, dynamic=False):
    """Raises `Mismatch` if the compiled operator differs from the eager one."""
    expected, is_random = run(op, sample)
    actual, _ = run(op, sample, _compiler(name, dynamic))

    if op.name in ANY_OF_EQUALS and sample.input.unique().numel() < sample.input.numel():
        actual, expected = actual[:1], expected[:1]

    def exact(place):
        try:
            return run(op, sample, dtype=torch.float64)[0][place]
        except RuntimeError:
            return None

    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        try:
            if is_random or UNINITIALISED.fullmatch(op.name):
                assert theirs is None or (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            elif theirs is not None:
                _assert_close(ours, theirs, functools.partial(exact, place))
        except AssertionError as error:
            raise Mismatch(f"result {place}: {error}") from None


def _causes(error):
    while error:
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__


def verdict(op, samples, dynamic=False, is_verbose=False):
    """ "passes", "unhandled" if aot_eager cannot do it either, "lacking", "error" or "wrong"; and the cause."""
    outcome = "passes", ""
    for number, sample in enumerate(samples):
        try:
            check(op, sample, dynamic=dynamic)
        except Exception as error:
            try:
                check(op, sample, "aot_eager", dynamic)
            except Exception as theirs:
                outcome = "unhandled", f"{type(theirs).__name__}: {theirs}"
                continue
            if lacking := next((each for each in _causes(error) if isinstance(each, UnsupportedError)), None):
                return "lacking", str(lacking).partition(". With")[0]
            if is_verbose:
                traceback.print_exception(error, limit=-6, file=sys.stdout)
            kind = "wrong" if isinstance(error, Mismatch) else "error"
            return kind, f"sample {number}, {sample.summary()}: {type(error).__name__}: {error}"
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default=".*", help="of whole names")
    parser.add_argument("--samples", type=int, help="the most for one operator, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    dtype, (shard, shards) = getattr(torch, options.dtype), map(int, options.shard.split("/"))
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for name in [name for name in operators(dtype) if re.fullmatch(options.pattern, name)][shard::shards]:
        op = operators(dtype)[name]
        kind, cause = verdict(
            op, samples_of(op, dtype, options.samples, options.seed), options.dynamic, options.verbose
        )
        counts[kind] += 1
        torch._dynamo.reset()
        if kind != "passes":
            print(f"{kind:9} {name}: {' '.join(cause.split())[: 100 if kind == 'unhandled' else 600]}", flush=True)
    handled = counts.total() - counts["unhandled"]
    print(f"{dict(counts)}: {counts['passes'] / max(handled, 1):.1%} of the {handled} that aot_eager handles")
    return int(bool(counts["wrong"]) or counts["passes"] < 0.9 * handled)


if __name__ == "__main__":
    sys.exit(main())
