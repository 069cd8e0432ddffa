"""Internal: the processors and GPUs that code is made for, as data."""
