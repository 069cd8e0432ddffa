"""Internal: the transforms of Python functions: `jit`, `grad`, `vmap` and loops."""
