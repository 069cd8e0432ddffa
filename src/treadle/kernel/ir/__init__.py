"""Internal: expressions, kernels and nests, with their text and what can be read off them."""
