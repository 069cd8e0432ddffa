"""From graphs that differ only in their numbers to one graph that has variables in their place."""
