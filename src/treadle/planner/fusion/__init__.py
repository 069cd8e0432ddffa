"""Internal: deciding which nodes share a kernel."""
