"""Internal: compiling, caching and running plans."""
