"""A nest as source for a GPU. `render.py` walks the nest, and `c/` and `wgsl/` spell it in their languages."""
