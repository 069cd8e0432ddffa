"""Causal attention and its variants. A peer that has a fused operator for one is given that operator."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.kernels import ENGINES, Kernel, normal, onnxruntime_runner
from benchmarks.ops import Ops
from benchmarks.work import Amount, Runner, flops


@dataclass(frozen=True)
class Attention:
    name: str
    heads: int
    length: int
    size: int
    has_alibi: bool = False
    """Whether each score falls with the distance from its query back to its key, at a slope for each head."""
    soft_cap: float = 0
    """Unless 0, each score becomes `tanh(score / soft_cap) * soft_cap`."""
    window: int = 0
    """Unless 0, how many keys a query sees."""

    @property
    def label(self) -> str:
        return f"{self.name}, {self.heads}x{self.length}x{self.size}"

    @property
    def amount(self) -> Amount:
        """Only the products that the mask leaves."""
        return flops(4 * self.heads * self.length * (self.window or self.length // 2) * self.size)

    def prepare(self, engine: str) -> Runner:
        generator = np.random.default_rng(0)
        arrays = [normal(generator, (1, self.heads, self.length, self.size)) for _ in range(3)]
        if engine == "torch-flex":
            return self._flex_attention(arrays)
        if engine == "onnxruntime-fused":
            return self._onnx_attention(arrays)
        if not (self.has_alibi or self.soft_cap or self.window):
            return ENGINES[engine](lambda ops, q, k, v: ops.attention(q, k, v), arrays, {})
        if engine == "torch" and not self.soft_cap:  # Its fused attention can add to the scores, but not cap them.
            return ENGINES[engine](_biased_attention, arrays, {"bias": self._bias()})
        return ENGINES[engine](self._plain_expression, arrays, {})

    def _slope(self, head: Any) -> Any:
        return 2.0 ** ((head + 1) * (-8 / self.heads))

    def _plain_expression(self, ops: Ops, q: Any, k: Any, v: Any) -> Any:
        places = ops.arange(self.length)
        distance = places.reshape(self.length, 1) - places
        scores = q @ ops.swap(k, -2, -1) * self.size**-0.5
        if self.has_alibi:
            scores = scores - self._slope(ops.arange(self.heads)).reshape(self.heads, 1, 1) * distance
        if self.soft_cap:
            scores = ops.tanh(scores / self.soft_cap) * self.soft_cap
        if self.window:
            scores = ops.where(distance < self.window, scores, -math.inf)
        return ops.softmax(ops.where(distance >= 0, scores, -math.inf)) @ v

    def _bias(self) -> np.ndarray:
        """What ALiBi and the masks add to the scores. It is computed once, and that is not timed."""
        distance = np.subtract.outer(np.arange(self.length), np.arange(self.length))
        slopes = self._slope(np.arange(self.heads)) if self.has_alibi else np.zeros(1)
        is_seen = (distance >= 0) & (distance < (self.window or self.length))
        return np.where(is_seen, -slopes.reshape(1, -1, 1, 1) * distance, -math.inf).astype(np.float32)

    def _flex_attention(self, arrays: list[np.ndarray]) -> Runner:
        import torch
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        slopes, window = self._slope(torch.arange(self.heads)), self.window or self.length

        def is_seen(batch: Any, head: Any, query: Any, key: Any) -> Any:
            return (key <= query) & (query - key < window)

        def change(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
            if self.has_alibi:
                score = score - slopes[head] * (query - key)
            if self.soft_cap:
                score = torch.tanh(score / self.soft_cap) * self.soft_cap
            return score

        blocks = create_block_mask(is_seen, None, None, self.length, self.length, device="cpu")
        return ENGINES["torch-compiled"](lambda ops, q, k, v: flex_attention(q, k, v, change, blocks), arrays, {})

    def _onnx_attention(self, arrays: list[np.ndarray]) -> Runner:
        """ONNX's Attention operator, which the export of the other rows would take apart."""
        from onnx import TensorProto, helper

        feed = dict(zip("qkv", arrays))
        if self.has_alibi or self.window:
            feed["bias"] = self._bias()
        node = helper.make_node("Attention", list(feed), ["y"], is_causal=1, softcap=float(self.soft_cap))
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in feed.items()]
        output = helper.make_tensor_value_info("y", TensorProto.FLOAT, arrays[0].shape)
        graph = helper.make_graph([node], "attention", inputs, [output])
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])
        return onnxruntime_runner(model.SerializeToString(), feed)


def _biased_attention(ops: Ops, q: Any, k: Any, v: Any, bias: Any) -> Any:
    """The bias holds the causal mask too, but only `is_causal` lets the CPU's kernel skip the masked blocks."""
    from torch.nn import functional

    return functional.scaled_dot_product_attention(q, k, v, attn_mask=bias, is_causal=True)


def attention_gradient(heads: int, length: int, size: int) -> Kernel:
    """The forward pass and the gradients of all three operands."""
    return Kernel(
        f"causal, {heads}x{length}x{size}",
        [(1, heads, length, size)] * 4,
        lambda ops, q, k, v, cotangent: ops.gradients(ops.attention, (q, k, v), cotangent),
        flops(6 * heads * length * length * size),
        takes_gradients=True,
    )
