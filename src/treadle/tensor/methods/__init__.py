"""Internal: the methods of `Tensor`, by family.

Each family derives from `TensorBase` and imports no other. One that calls the methods of others says `self: Tensor`.
"""
