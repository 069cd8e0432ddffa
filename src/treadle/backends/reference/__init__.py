"""Internal: slow interpreters in NumPy, which the generated code is checked against."""
