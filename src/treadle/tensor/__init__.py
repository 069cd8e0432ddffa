"""Internal: the implementation of `treadle.Tensor`."""
