"""Internal: from a graph to the graph of its gradients."""
