"""Internal: from a kernel to a nest that a back end can render."""
