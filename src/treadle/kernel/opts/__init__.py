"""Internal: the checked transformations of a kernel's loops."""
