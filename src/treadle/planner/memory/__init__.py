"""Internal: deciding where in memory each value of a plan lies."""
