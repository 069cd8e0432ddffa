"""Internal: from a graph to a plan."""
