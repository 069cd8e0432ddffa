"""A GPU proves each of its features on a small program, before a kernel relies on it."""
