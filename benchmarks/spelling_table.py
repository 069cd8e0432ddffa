"""Equal ways to write each headline kernel. The first of each is the usual one."""

from typing import Any, NamedTuple

from benchmarks.expressions import Operand, Shape


class Spellings(NamedTuple):
    available: dict[str, Any]
    """The operands that the expressions may name."""
    usual: str
    others: list[str]


def operands(**shapes: Shape) -> dict[str, Operand]:
    return {name: Operand(shape) for name, shape in shapes.items()}


SCORES = "q @ k.transpose(-2, -1)"
CAUSAL = "(Tensor.arange(1024)[:, None] >= Tensor.arange(1024))"
MASKED = f"(s := {CAUSAL}.where({SCORES}, -math.inf))"
MASK = "Tensor.ones(1024, 1024, dtype='bool').triu(1)"
PADDED = "x.pad((1, 1, 1, 1))"
WINDOWS = f"{PADDED}.unfold(2, 3, 1).unfold(3, 3, 1)"
TAPS = "for i in range(3) for j in range(3)"
INNER = "0.7978845608 * (y + 0.044715 * y * y * y)"

SPELLINGS = {
    "matmul": Spellings(
        operands(a=(1024, 1024), b=(1024, 1024)),
        "a @ b",
        [
            "Tensor.einsum('ik,kj->ij', a, b)",
            "(b.T @ a.T).T",
            "(a[:, :, None] * b).sum(1)",
            "(a[:, None, :] * b.T).sum(-1)",
            "(a.T[:, :, None] * b[:, None, :]).sum(0)",
            "(a[:, :, None] * b).mean(1) * 1024",
            "(a[:, :, None] * b * 0.5).sum(1) * 2",
            "(a.reshape(16, 64, 1024) @ b).reshape(1024, 1024)",
            "a[:, :512] @ b[:512] + a[:, 512:] @ b[512:]",
            "(a[:512] @ b).cat(a[512:] @ b)",
            "(a.reshape(1024, 32, 32, 1) * b.reshape(32, 32, 1024)).sum((1, 2))",
            "(a.reshape(1024, 32, 32, 1) * b.reshape(32, 32, 1024)).sum(2).sum(1)",
            "td.vmap(lambda row: row @ b)(a)",
            "b.reshape(1, 1024, 32, 32).conv2d(a.reshape(1024, 1024, 1, 1)).reshape(1024, 1024)",
        ],
    ),
    "matrix-vector": Spellings(
        operands(w=(4096, 2048), x=(2048,)),
        "w @ x",
        [
            "(w * x).sum(1)",
            "x @ w.T",
            "(w @ x[:, None])[:, 0]",
            "(w.T * x[:, None]).sum(0)",
            "(w * x).reshape(4096, 64, 32).sum(2).sum(1)",
            "td.vmap(lambda row: row.dot(x))(w)",
        ],
    ),
    "elementwise": Spellings(
        operands(x=(2048, 2048), a=(2048, 2048), b=(2048, 2048)),
        "(x * a + b).gelu() + x",
        [
            f"0.5 * (y := x * a + b) * (1 + ({INNER}).tanh()) + x",
            "0.5 * (y := x * a + b) * (1 + (0.7978845608 * (y + 0.044715 * y**3)).tanh()) + x",
            f"(y := x * a + b) * (2 * {INNER}).sigmoid() + x",
            f"(y := x * a + b) / (1 + (-2 * {INNER}).exp()) + x",
            "((x.T * a.T + b.T).gelu() + x.T).T",
            "((x.flatten() * a.flatten() + b.flatten()).gelu() + x.flatten()).reshape(2048, 2048)",
            "(x * a).stack(b).sum(0).gelu() + x",
            "Tensor.cat(*(half.gelu() for half in (x * a + b).chunk(2, 1)), dim=1) + x",
            "(y := x * a + b)[:, :1024].gelu().cat((y[:, 1024:] + 0).gelu(), dim=1) + x",
            "Tensor.stack(x * a, b, dim=-1).mean(-1).mul(2).gelu() + x",
            "(x.stack(b) * a.stack(Tensor.ones(2048, 2048))).sum(0).gelu() + x",
            "Tensor.cat(*(x * a + b).chunk(4)).gelu() + x",
            "td.vmap(lambda x, a, b: (x * a + b).gelu() + x)(x, a, b)",
        ],
    ),
    "softmax": Spellings(
        operands(x=(4096, 1024)),
        "x.softmax(-1)",
        [
            "(e := (x - x.max(-1, True)).exp()) / e.sum(-1, True)",
            "(e := (x - x.max(-1, True)).exp()) * e.sum(-1, True).reciprocal()",
            "(e := ((x - x.max(-1, True)) * math.log2(math.e)).exp2()) / e.sum(-1, True)",
            "(e := math.e ** (x - x.max(-1, True))) / e.sum(-1, True)",
            "(e := (x - x.max(-1, True)).exp()) / (e @ Tensor.ones(1024, 1))",
            "(x - x.max(-1, True)).exp().normalize(p=1)",
            "(x - x.logsumexp(-1, True)).exp()",
            "x.log_softmax(-1).exp()",
            "(x - (m := x.max(-1, True)) - (x - m).exp().sum(-1, True).log()).exp()",
            "(x.T - x.T.logsumexp(0)).exp().T",
            "(e := (1 / math.e) ** (x.max(-1, True) - x)) / e.sum(-1, True)",
            "(-x).softmin(-1)",
            "x.T.softmax(0).T",
            "td.vmap(Tensor.softmax)(x)",
            "td.grad(lambda x: x.logsumexp(-1).sum())(x)",
        ],
    ),
    "layer-norm": Spellings(
        operands(x=(4096, 1024), w=(1024,), b=(1024,)),
        "x.layernorm() * w + b",
        [
            "(x - x.mean(-1, True)) / (x.var(-1, True, 0) + 1e-5).sqrt() * w + b",
            "(x - x.mean(-1, True)) / (x.std(-1, True, 0) ** 2 + 1e-5) ** 0.5 * w + b",
            "(c := x - x.mean(-1, True)) * ((c * c).mean(-1, True) + 1e-5).rsqrt() * w + b",
            "(c := x - x.sum(-1, True) / 1024) * ((c**2).sum(-1, True) / 1024 + 1e-5) ** -0.5 * w + b",
            "(x - (m := x.mean(-1, True))) * (x.square().mean(-1, True) - m * m + 1e-5).rsqrt() * w + b",
            "x * (g := (x.var(-1, True, 0) + 1e-5).rsqrt() * w) + (b - x.mean(-1, True) * g)",
            "(c := x - x.mean(-1, True)) * (Tensor.einsum('ij,ij->i', c, c) / 1024 + 1e-5).rsqrt()[:, None] * w + b",
            "x.reshape(4096, 32, 32).layernorm((1, 2)).reshape(4096, 1024) * w + b",
            "x.T.layernorm(0).T * w + b",
            "td.vmap(lambda row: row.layernorm() * w + b)(x)",
        ],
    ),
    "chain": Spellings(
        operands(a=(4096, 64), b=(64, 4096), c=(4096, 64)),
        "a @ b @ c",
        [
            "(c.T @ (b.T @ a.T)).T",
            "Tensor.einsum('ik,kl->il', Tensor.einsum('ij,jk->ik', a, b), c)",
            "((a[:, :, None] * b).sum(1)[:, :, None] * c).sum(1)",
            "(a @ b * 0.5) @ c * 2",
            "(a.reshape(8, 512, 64) @ b @ c).reshape(4096, 64)",
            "a @ b[:, :2048] @ c[:2048] + a @ b[:, 2048:] @ c[2048:]",
            "td.vmap(lambda row: row @ b @ c)(a)",
        ],
    ),
    "attention": Spellings(
        operands(q=(8, 1024, 64), k=(8, 1024, 64), v=(8, 1024, 64)),
        "q.scaled_dot_product_attention(k, v, is_causal=True)",
        [
            f"({MASKED} / 8).softmax(-1) @ v",
            f"({SCORES} / 8).masked_fill({MASK}, -math.inf).softmax(-1) @ v",
            f"({SCORES} / 8).masked_fill({MASK}, -1e9).softmax(-1) @ v",
            f"({SCORES} / 8 + Tensor.full((1024, 1024), -math.inf).triu(1)).softmax(-1) @ v",
            f"q.scaled_dot_product_attention(k, v, attn_mask={CAUSAL})",
            f"{CAUSAL}.where(Tensor.einsum('hqd,hkd->hqk', q / 8, k), -math.inf).softmax(-1) @ v",
            f"{CAUSAL}.where((q[:, :, None] * k[:, None]).sum(-1) / 8, -math.inf).softmax(-1) @ v",
            f"(e := (({MASKED} - s.max(-1, True)) / 8).exp()) / e.sum(-1, True) @ v",
            f"(e := (({MASKED} - s.max(-1, True)) / 8).exp()) @ v / e.sum(-1, True)",
            f"(e := (({MASKED} - s.max(-1, True)) * (math.log2(math.e) / 8)).exp2()) / e.sum(-1, True) @ v",
            f"({MASKED} / 8 - (s / 8).logsumexp(-1, True)).exp() @ v",
            f"(e := (({MASKED} - s.max(-1, True)) / 8).exp()).sum(-1, True).reciprocal() * (e @ v)",
            f"Tensor.einsum('hqk,hkd->hqd', e := (({MASKED} - s.max(-1, True)) / 8).exp(), v) / e.sum(-1)[..., None]",
            f"(e := math.e ** (({MASKED} - s.max(-1, True)) / 8)) @ v / (e.sum(-1, True) + 1e-30)",
            f"({MASKED} / 8).log_softmax(-1).exp() @ v",
            f"{CAUSAL}.T.where(k @ q.transpose(1, 2) / 8, -math.inf).softmax(1).transpose(1, 2) @ v",
            "td.vmap(lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True))(q, k, v)",
        ],
    ),
    "convolution": Spellings(
        operands(x=(8, 64, 56, 56), w=(64, 64, 3, 3)),
        "x.conv2d(w, padding=1)",
        [
            f"{PADDED}.conv2d(w)",
            f"Tensor.einsum('nchwij,ocij->nohw', {WINDOWS}, w)",
            f"({WINDOWS}[:, None] * w[:, :, None, None]).sum((2, 5, 6))",
            f"(w.flatten(1) @ {WINDOWS}.permute(0, 1, 4, 5, 2, 3).reshape(8, 576, -1)).reshape(8, 64, 56, 56)",
            f"sum(Tensor.einsum('nchw,oc->nohw', {PADDED}[..., i : i + 56, j : j + 56], w[..., i, j]) {TAPS})",
            "x.conv_transpose2d(w.transpose(0, 1).flip(2, 3), padding=1)",
            "x.transpose(2, 3).conv2d(w.transpose(2, 3), padding=1).transpose(2, 3)",
            "x.conv2d(w[:32], padding=1).cat(x.conv2d(w[32:], padding=1), dim=1)",
            "td.vmap(lambda image: image[None].conv2d(w, padding=1)[0])(x)",
        ],
    ),
}
