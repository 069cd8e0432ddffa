"""Internal: dtypes, index algebra, graph nodes and rewriting."""
