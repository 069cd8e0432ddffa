"""Soft float: float64 from integer instructions, for a target that has no float64.

Pairs of float32 would be faster. But they have float32's range, and they need a compiler that keeps every rounding as
it was written, which Metal's and WGSL's need not. Integers give the very bits of IEEE 754, whatever compiles them.
"""
