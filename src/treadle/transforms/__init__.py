"""Internal: graph-to-graph transforms."""
