"""Internal: the methods of `Tensor`, by family."""
