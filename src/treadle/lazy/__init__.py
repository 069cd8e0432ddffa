"""Internal: all that changes while a program runs: values, the cells that hold them, and their evaluation."""
