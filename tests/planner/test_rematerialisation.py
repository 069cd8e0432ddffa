"""Large intermediates that never reach memory: chained products, attention and its gradients."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensor.oracle import assert_close, normal

import treadle as td
from treadle import AxisType, Context, Opt, OptOps, Tensor
from treadle.kernel.ir.work import operations


def chain(m, k, n, p):
    arrays = normal(m, k), normal(k, n, seed=1) / k**0.5, normal(n, p, seed=2) / n**0.5
    a, b, c = (Tensor(each.astype(np.float32)) for each in arrays)
    return a @ b @ c, arrays[0].astype(float) @ arrays[1] @ arrays[2]


@pytest.mark.parametrize("sizes", [(16,) * 4, (1024,) * 4, (37, 19, 301, 23), (5, 3, 1000, 2)])
def test_a_chain_is_one_kernel_exactly_when_the_setting_says(sizes):
    for level, kernels in [(0, 2), (2, 1), (0, 2)]:
        with Context(PCONTIG=level):
            result, expected = chain(*sizes)
            assert len(td.plan(result).calls) == kernels
            assert_close(result, expected, atol=3e-5)


def test_by_default_only_a_wide_intermediate_is_fused():
    for sizes, kernels in [((4096, 64, 4096, 64), 1), ((1024,) * 4, 2), ((16,) * 4, 2)]:
        m, k, n, p = sizes
        assert len(td.plan(Tensor.empty(m, k) @ Tensor.empty(k, n) @ Tensor.empty(n, p)).calls) == kernels


@Context(PCONTIG=2)
@pytest.mark.parametrize("amounts", [(4, 4), (2, 8), (8, 2)])
@pytest.mark.parametrize("demotes_first", [True, False])
def test_demote_composes_with_splits_of_producer_and_reader(amounts, demotes_first):
    result, expected = chain(32, 16, 24, 8)
    axes = td.plan(result.contiguous(opts=[])).calls[0].axes
    producer, reader = (
        next(a.name for a in axes if (a.extent, a.type) == key) for key in [(24, AxisType.LOOP), (24, AxisType.REDUCE)]
    )
    splits = [
        Opt(OptOps.SPLIT, producer, (amounts[0], AxisType.UPCAST)),
        Opt(OptOps.SPLIT, reader, (amounts[1], AxisType.UNROLL)),
    ]
    demotion = [Opt(OptOps.DEMOTE, 0, 8), Opt(OptOps.SPLIT, "i0d", (4, AxisType.VECTOR))]
    tuned = result.contiguous(opts=demotion + splits if demotes_first else splits + demotion)
    assert "local0: float32[192]" in str(td.plan(tuned).calls[0])
    assert_close(tuned, expected)


@Context(PCONTIG=2)
@pytest.mark.parametrize(
    ("sizes", "axis", "amount", "reason"),
    [((16,) * 4, 0, 5, "does not divide"), ((16,) * 4, "r0", 4, "REDUCE axis"), ((16,) * 4, "i1", 4, "no stage shares"),
     ((16,) * 4, 0, 1, "above 1"), ((1 << 16, 16, 256, 16), 0, 1 << 16, "budget")],
)  # fmt: skip
def test_demote_refuses(sizes, axis, amount, reason):
    with pytest.raises(td.KernelOptError, match=reason):
        td.plan(chain(*sizes)[0].contiguous(opts=[Opt(OptOps.DEMOTE, axis, amount)]))


def compare(ours, theirs, shapes, atol=2e-5, dtype="float32", kernels=1):
    """The value and all gradients, with nothing of the scores' size stored."""
    arrays = [Tensor(normal(*shape, seed=seed)).cast(dtype).realize() for seed, shape in enumerate(shapes)]
    wide = [torch.tensor(each.double().numpy(), requires_grad=True) for each in arrays]
    expected = theirs(*wide)
    seed = Tensor(normal(*expected.shape)).cast(dtype).realize()
    with Context(PCONTIG=2):
        result = ours(*arrays)
        assert len(td.plan(result).calls) <= kernels
        found = [result, *result.gradient(*arrays, gradient=seed)]
        scores = math.prod(shapes[0][:-1]) * shapes[1][-2]
        assert all(each.size < scores for call in td.plan(*found).calls for each in call._call.kernel.written)
        Tensor.realize(*found)
    for result, wanted in zip(
        found, [expected, *torch.autograd.grad(expected, wide, torch.tensor(seed.double().numpy()))]
    ):
        assert_close(result, wanted.detach(), rtol=atol, atol=atol)


SHAPES = [(2, 45, 8), (2, 300, 8), (2, 300, 6)]
KEPT = normal(45, 300) > 0
KEPT[3], KEPT[5, :280] = False, False
ATTENTIONS = {
    "plain": {},
    "causal": {"is_causal": True},
    "boolean": {"attn_mask": KEPT},
    "additive": {"attn_mask": np.where(KEPT, 30 * normal(45, 300, seed=1), -np.inf).astype(np.float32)},
}


def attention(options):
    def converted(make):
        return {name: make(value) if isinstance(value, np.ndarray) else value for name, value in options.items()}

    def as_torch(array):
        return torch.tensor(array if array.dtype == bool else array.astype(float))

    return (
        lambda *operands: Tensor.scaled_dot_product_attention(*operands, **converted(Tensor)),
        lambda *operands: F.scaled_dot_product_attention(*operands, **converted(as_torch)),
    )


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_and_its_gradients(name):
    compare(*attention(ATTENTIONS[name]), SHAPES, atol=1e-4)


def test_grouped_query_heads():
    compare(*attention({"is_causal": True, "enable_gqa": True}), [(4, 270, 8), (2, 270, 8), (2, 270, 8)])


def test_16_bit_attention():
    compare(*attention({"is_causal": True}), [(2, 270, 8)] * 3, atol=0.02, dtype="bfloat16")


def variant(change):
    def attend(library, q, k, v):
        distance = library.arange(q.shape[-2]).reshape(-1, 1) - library.arange(k.shape[-2])
        return change(q @ k.transpose(-1, -2), distance) @ v

    return lambda *each: attend(Tensor, *each), lambda *each: attend(torch, *each)


def by_hand(scores, distance):
    weights = (scores - (scores.amax(-1, True) if torch.is_tensor(scores) else scores.max(-1, True)).detach()).exp()
    return weights / weights.sum(-1, True)


VARIANTS = {
    "alibi": lambda s, d: (s - 0.1 * d).masked_fill(d < 0, -math.inf).softmax(-1),
    "window": lambda s, d: ((s / 3).tanh() * 3).masked_fill((d < 0) | (d >= 20), -math.inf).softmax(-1),
    "sigmoid": lambda s, d: (s - 4).sigmoid() * (d >= 0),
    "by hand": by_hand,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_written_as_plain_expressions(name):
    compare(*variant(VARIANTS[name]), [(2, 290, 8)] * 3)


@Context(PCONTIG=2)
def test_softmax_of_rows_that_are_all_masked_or_infinite_is_nan():
    q, k, v = (normal(*shape) for shape in [(20, 4), (600, 4), (600, 4)])
    bias = np.zeros((20, 600), np.float32)
    bias[2], bias[4, :512], bias[6, 400], bias[8, 10], bias[10, 300:] = -np.inf, -np.inf, np.inf, np.nan, 200
    ours, theirs = variant(
        lambda s, d: (s + type(s)(bias)).masked_fill(d < -550, -math.inf).masked_fill(d > -12, -math.inf).softmax(-1)
    )
    assert_close(ours(*map(Tensor, (q, k, v))), theirs(*map(torch.tensor, (q, k, v))), atol=1e-4)
    ours, theirs = variant(lambda s, d: s.masked_fill(d < 5, -math.inf).softmax(-1))
    assert_close(ours(*map(Tensor, (q, k, v))), theirs(*map(torch.tensor, (q, k, v))))


@Context(PCONTIG=2)
def test_dropout_keeps_the_mean_and_has_the_right_variance():
    Tensor.manual_seed(0)
    q, k, v = Tensor(np.zeros((512, 4), np.float32)), Tensor(normal(400, 4)), Tensor(np.ones((400, 2), np.float32))
    with Tensor.train():
        result = q.scaled_dot_product_attention(k, v, dropout_p=0.25)
    assert all(each.size <= 1024 for call in td.plan(result).calls for each in call._call.kernel.written)
    assert result.numpy().mean() == pytest.approx(1, abs=0.005)
    assert result.numpy()[:, 0].var() == pytest.approx(0.25 / 0.75 / 400, rel=0.2)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.1}])
@pytest.mark.parametrize("returns_value", [True, False])
def test_scratch_grows_linearly_with_the_sequence(options, returns_value):
    def scratch(length):
        q, k, v, seed = (Tensor.empty(4, length, 64) for _ in range(4))
        with Tensor.train(), Context(NOOPT=1):
            result = q.scaled_dot_product_attention(k, v, **options)
            return td.plan(*[result] * returns_value, *result.gradient(q, k, v, gradient=seed)).scratch_bytes

    assert scratch(8192) < 64e6
    assert scratch(32768) < 4.1 * scratch(8192)


def test_the_backward_pass_reuses_the_result_for_its_row_sums():
    q, k, v, seed = (Tensor.empty(4, 2048, 64) for _ in range(4))
    result = q.scaled_dot_product_attention(k, v)
    with Context(NOOPT=1):
        calls = td.plan(result, *result.gradient(q, k, v, gradient=seed)).calls
    assert sum(operations(call._call.kernel, {}) for call in calls) < 11 * 2 * 4 * 2048 * 2048 * 64


@pytest.mark.parametrize(("name", "bounds"), [("alibi", 1), ("window", 2), ("sigmoid", 1), ("by hand", 0)])
def test_index_masks_become_loop_bounds(name, bounds):
    (call,) = td.plan(variant(VARIANTS[name])[0](*[Tensor.empty(2, 2048, 16)] * 3)).calls
    assert max(len(stage.support) for stage in call._kernel.stages) == 2 * bounds


def test_one_compilation_serves_every_length_of_a_cache():
    q, k, v = (normal(2, 700, 8, seed=seed) for seed in range(3))

    @td.jit
    def attend(q, k, v, start, count):
        places = Tensor.arange(start + count)
        scores = q[:, start : start + count] @ k[:, : start + count].transpose(1, 2)
        return (places <= places[start:, None]).where(scores, -math.inf).softmax() @ v[:, : start + count]

    expected = F.scaled_dot_product_attention(*map(torch.tensor, (q, k, v)), is_causal=True, scale=1)
    for start, count in [(0, 1), (0, 100), (250, 13), (600, 100)]:
        sizes = td.Variable("start", 0, 600).bind(start), td.Variable("count", 1, 100).bind(count)
        assert_close(attend(*map(Tensor, (q, k, v)), *sizes), expected[:, start : start + count])


def test_norm_matmul_activation_matmul_is_one_kernel():
    x, first, second = normal(2048, 32), normal(32, 300) / 6, normal(300, 24) / 17
    result = (Tensor(x).layernorm() @ Tensor(first)).gelu() @ Tensor(second)
    assert len(td.plan(result).calls) == 1
    hidden = F.gelu(F.layer_norm(torch.tensor(x), [32]) @ torch.tensor(first), approximate="tanh")
    assert_close(result, hidden @ torch.tensor(second))


@Context(PCONTIG=2)
@pytest.mark.parametrize("masks_scores", [True, False])
def test_a_row_whose_weights_are_all_replaced_by_zero_is_zero_even_if_they_were_nan(masks_scores):
    q, k, v = (normal(*shape[1:], seed=seed) for seed, shape in enumerate(SHAPES))
    q[[3, 7], 0] = np.nan

    def attend(make):
        scores, is_dropped = make(q) @ make(k).T, make(~KEPT)
        scores = scores.masked_fill(is_dropped, -math.inf) if masks_scores else scores
        return scores.softmax(-1).masked_fill(is_dropped, 0) @ make(v)

    assert len(td.plan(attend(Tensor)).calls) == 1
    assert not attend(torch.tensor)[3].any()
    assert_close(attend(Tensor), attend(torch.tensor))


@Context(PCONTIG=2)
def test_attention_over_no_keys_is_zero():
    q, k, v = (Tensor(normal(*shape[1:])) for shape in SHAPES)
    length = td.Variable("length", 0, 300).bind(0)
    assert_close((q @ k[:length].T).softmax() @ v[:length], np.zeros((45, 6)))


@Context(PCONTIG=2)
def test_a_sum_over_very_many_blocks_stays_accurate():
    q, k, v = (Tensor(np.full((rows, 2), 0.1, np.float32)) for rows in (70, 1 << 22, 1 << 22))
    result = (q @ k.T).softmax() @ v
    assert len(td.plan(result).calls) == 1
    assert_close(result, np.full((70, 2), 0.1), rtol=1e-5, atol=0)


@Context(PCONTIG=2)
def test_a_maximum_that_rescales_nothing_and_a_mask_that_hides_everything():
    q, k, v = normal(70, 3), normal(3, 5, seed=1), normal(5, 3, seed=2)
    scores = Tensor(q) @ Tensor(k)
    assert_close(scores * scores.max(1, True) @ Tensor(v), q @ k * (q @ k).max(1, keepdims=True) @ v)
    assert_close((Tensor.arange(5) < 0).where(scores, 2) @ Tensor(v), np.full((70, 5), 2) @ v)


def test_the_gradient_of_a_learned_temperature_stores_no_scores():
    def attend(q, k, v, temperature):
        return (q @ k.transpose(-1, -2) * temperature).softmax(-1) @ v

    compare(attend, attend, [*SHAPES, (2, 1, 1)], atol=1e-4)
    inputs = [*(Tensor.empty(2, 4096, 32) for _ in range(3)), Tensor.empty(2, 1, 1)]
    with Context(NOOPT=1):
        assert td.plan(*attend(*inputs).square().sum().gradient(*inputs)).scratch_bytes < 8e6


@Context(PCONTIG=2, DEV="SIM", TARGET="sm_80")
def test_a_reader_that_is_split_after_packing_reads_nothing_that_a_mask_skipped():
    q, k, v = normal(2, 2), normal(2, 130, seed=1), normal(130, 2, seed=2)
    result = (Tensor.arange(130) > 58).where(Tensor(q) @ Tensor(k), -math.inf).softmax() @ Tensor(v)
    call = td.plan(result.contiguous(opts=[])).calls[0]
    terms = [axis.name for axis in call.axes if axis.type is AxisType.REDUCE][-1]
    opts = [Opt(OptOps.STAGE, terms, call.operands[-1]), Opt(OptOps.SPLIT, terms, (8, AxisType.UNROLL))]
    assert_close(result.contiguous(opts=opts), torch.tensor(q @ k)[:, 59:].softmax(1) @ torch.tensor(v[59:]))


def test_heads_that_a_reshape_splits_from_the_batch_and_merges_again():
    def attend(q, k, v):
        return (q @ k.transpose(1, 2)).reshape(2, 3, 45, 300).softmax(-1).reshape(6, 45, 300) @ v

    compare(attend, attend, [(6, *shape[1:]) for shape in SHAPES], atol=1e-4)
    q, k, v = (Tensor.empty(6, 4096, 32) for _ in range(3))
    result = (q @ k.transpose(1, 2)).reshape(2, 3, 4096, 4096).softmax(-1).reshape(6, 4096, 4096) @ v
    with Context(NOOPT=1):
        assert td.plan(*result.square().sum().gradient(q, k, v)).scratch_bytes < 16e6


def test_gradients_without_the_result_make_it_for_their_row_sums():
    arrays = [normal(2, 1100, 16, seed=seed) for seed in range(4)]
    *ours, cotangent = map(Tensor, arrays)
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays[:3]]
    found = Tensor.scaled_dot_product_attention(*ours, is_causal=True).gradient(*ours, gradient=cotangent)
    with Context(THREADS=64):  # With so many threads for two batches, each gradient has a kernel of its own.
        assert len(td.plan(*found).calls) == 4
    Tensor.realize(*found)
    torch.nn.functional.scaled_dot_product_attention(*theirs, is_causal=True).backward(torch.tensor(arrays[3]))
    for gradient, oracle in zip(found, theirs):
        assert_close(gradient, oracle.grad, atol=1e-4)


def test_only_a_mask_on_the_indices_has_a_small_product_computed_again():
    def products(loss, *leaves):
        with Context(NOOPT=1, THREADS=64):
            return sum(str(call).count("sum(") for call in td.plan(*loss.gradient(*leaves)).calls)

    x, weight = Tensor(normal(2048, 128)), Tensor(normal(128, 256))
    loss = (x @ weight).sparse_categorical_crossentropy(Tensor(np.arange(2048) % 256))
    with Context(PCONTIG=0):
        stored = products(loss, x, weight)
    assert products(loss, x, weight) == stored

    q, k, v = (Tensor(normal(64, 128, 32, seed=seed)) for seed in range(3))
    with Context(NOOPT=1, THREADS=1):
        gradients = q.scaled_dot_product_attention(k, v, is_causal=True).square().sum().gradient(q, k, v)
        assert any("summing loop" in str(call) for call in td.plan(*gradients).calls)
