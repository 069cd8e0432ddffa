"""Internal: the implementation of `treadle.Tensor` and `treadle.jit`."""
