"""Internal: kernels that users write."""
