"""Internal: what runs a graph or a nest."""
