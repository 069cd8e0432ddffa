"""Internal: from a graph on groups of devices to one on single devices."""
