"""Compiling a function ahead of time, into a library that needs no Python."""
