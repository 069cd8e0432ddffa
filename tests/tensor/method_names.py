"""The methods and properties that `Tensor` promises."""

_NAMES = """
empty zeros ones full arange linspace eye full_like zeros_like ones_like manual_seed rand rand_like randn randn_like
randint randperm normal uniform scaled_uniform glorot_uniform kaiming_uniform kaiming_normal

logical_not neg log log2 log10 exp exp2 sqrt rsqrt sin cos tan asin acos atan trunc ceil floor round isinf isnan
isfinite lerp square clamp clip sign abs reciprocal relu sigmoid logsigmoid hardsigmoid elu celu selu swish silu
relu6 hardswish tanh sinh cosh atanh asinh acosh hardtanh erf gelu quick_gelu leaky_relu mish softplus softsign add
sub mul div mod fmod bitwise_xor bitwise_and bitwise_or bitwise_not lshift rshift pow maximum minimum where copysign
expm1 log1p erfc atan2 hypot lgamma digamma erfinv nan_to_num
norm cdist outer trace unbind index_select scatter_add median nanmedian quantile grid_sample mse_loss
logaddexp cast bitcast float half int bool bfloat16 double long short

view reshape expand permute flip shrink pad __getitem__ gather cat stack repeat repeat_interleave split chunk unfold
meshgrid squeeze unsqueeze T transpose flatten unflatten diag diagonal roll rearrange

sum prod max min any all isclose allclose mean var var_mean std std_mean softmax log_softmax softmin normalize
logsumexp logcumsumexp argmax argmin avg_pool2d max_pool2d max_unpool2d conv2d conv_transpose2d dot matmul einsum
cumsum cumprod cummax cummin triu tril interpolate scatter scatter_reduce masked_select masked_fill nonzero sort
searchsorted bincount
unique argsort topk multinomial linear sequential layernorm batchnorm dropout one_hot scaled_dot_product_attention
binary_crossentropy binary_crossentropy_logits sparse_categorical_crossentropy cross_entropy nll_loss qr svd

shape dtype device ndim numel element_size nbytes is_floating_point size data item tolist numpy realize replace
assign detach clone to to_ contiguous contiguous_backward gradient backward
"""

METHOD_NAMES = _NAMES.split()
