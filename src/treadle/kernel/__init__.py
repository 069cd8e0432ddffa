"""Internal: the kernel form, its opts and heuristics, and lowering to a nest."""
