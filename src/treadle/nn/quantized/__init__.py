"""Internal: weights that are stored as a few bits each, and decoded as they are read. `nn` gives the public names."""
