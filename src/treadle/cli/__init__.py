"""Internal: the `treadle` command."""
